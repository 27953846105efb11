"""The PyTorch model as the other stages see it: flat tensors in, named tensors out."""
