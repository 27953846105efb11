"""Exports a zoo of models, each in its own process."""
