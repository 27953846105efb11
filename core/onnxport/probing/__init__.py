"""Chooses the inputs that a file is tried on, and records what the model answers to them."""
