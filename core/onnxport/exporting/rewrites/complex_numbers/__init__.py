"""Computes with complex numbers as pairs of real tensors, since ONNX Runtime has no others."""
