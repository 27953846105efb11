"""Says why a file was rejected, and what would succeed."""
