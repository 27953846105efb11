"""Lets the Python API take loaders, datasets, lists and tensors where a flag takes a path."""
