"""The steps that a file records, from a raw file to its answer."""
