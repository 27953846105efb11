"""Equivalent forms for PyTorch calls that an exporter gets wrong or refuses."""
