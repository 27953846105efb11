"""Reads checkpoints, loads them into a model, and records which ones were loaded."""
