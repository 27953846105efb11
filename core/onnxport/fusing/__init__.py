"""Replaces attention, rotary embeddings and norms by forms that ONNX Runtime runs faster."""
