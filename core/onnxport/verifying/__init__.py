"""Compares an ONNX file with the model."""
