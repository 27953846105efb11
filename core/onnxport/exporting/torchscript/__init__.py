"""All that needs the TorchScript tracer and its ONNX exporter, which torch is removing.

The rest of the core knows this package only by its line in `strategies.EXPORTERS`.
"""
