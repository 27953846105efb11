"""Finds what probing cannot: values and sizes that leave the graph for Python."""
