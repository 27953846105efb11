from importlib.util import find_spec

# Test modules import MONAI at their top, which on a new torch needs the plugin's help.
if find_spec("onnxport_monai"):
    from onnxport_monai.framework import import_monai

    import_monai()

# Imported in the plain way, Ultralytics would look for the network and write its settings.
if find_spec("onnxport_ultralytics"):
    from onnxport_ultralytics.framework import import_ultralytics

    import_ultralytics()
