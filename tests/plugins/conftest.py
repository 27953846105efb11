from importlib.util import find_spec

# Test modules import MONAI at their top, which on a new torch needs the plugin's help.
if find_spec("onnxport_monai"):
    from onnxport_monai.framework import import_monai

    import_monai()
