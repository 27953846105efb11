"""Every private or deprecated part of torch that onnxport uses, behind capability checks."""
