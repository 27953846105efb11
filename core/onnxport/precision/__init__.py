"""Approximates a verified graph in fp16 or int8, and holds it to a gate."""
