"""The command line: a thin shell over the Python API that alone draws progress and results."""
