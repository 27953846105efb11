"""Decides whether two sets of arrays agree. It knows no model and no runtime."""
