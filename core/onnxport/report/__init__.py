"""`--report`: the result as JSON, or as a page."""
