"""Turns what a plugin returns into a model that is ready to run, with its inputs and weights."""
