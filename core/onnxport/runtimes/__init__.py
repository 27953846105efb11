"""The programs that run an ONNX file, behind one protocol."""
