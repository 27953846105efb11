"""Reading, finishing and writing ONNX files."""
