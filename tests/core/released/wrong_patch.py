import onnxport


@onnxport.hookimpl
def patch_for_export(model):
    model.act.forward = lambda x: x.relu()
