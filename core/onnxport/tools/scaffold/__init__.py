"""`onnxport new-plugin`, and the files that it starts from."""
