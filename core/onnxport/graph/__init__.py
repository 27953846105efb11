"""Reads, rewrites, joins and writes ONNX graphs."""
