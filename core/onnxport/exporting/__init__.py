"""Both of torch's exporters behind one interface."""
