"""The verifying stage: compares an ONNX file with the model, and explains a failure."""
