"""Finds what probing cannot: values and sizes that leave the graph for Python.

`recorder` runs the model and notes each such place. `leaks` decides which of the values matter, and
`conditions` works out at which sizes the model may act differently.
"""
