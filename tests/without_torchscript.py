"""Takes the TorchScript tracer and its ONNX exporter out of torch, as a later release will."""

import inspect
import sys

import torch

from onnxport._torch.lookup import optional

REMOVED = {
    "torch._C:": [
        "_create_graph_by_tracing",
        "_create_function_from_trace",
        "_create_function_from_trace_with_dict",
        "_get_value_trace",
        "_set_tracing_state",
        *(name for name in dir(torch._C) if name.startswith("_jit_pass_onnx")),
    ],
    "torch.jit:": ["trace", "trace_module", "_get_trace_graph", "optimized_execution"],
    "torch.jit._trace:": ["trace", "trace_module", "_get_trace_graph", "ONNXTracedModule"],
    "torch.onnx:": ["register_custom_op_symbolic", "unregister_custom_op_symbolic", "utils"],
}
MODULES = ["torch.onnx.utils", "torch.onnx._internal.torchscript_exporter.utils"]


def remove_torchscript(monkeypatch):
    # These modules of torch still name the tracer when they are imported.
    import torch._dynamo
    import torch._export.converter

    for owner, names in REMOVED.items():
        for name in names:
            monkeypatch.delattr(optional(owner), name, raising=False)
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    export = torch.onnx.export

    def only_dynamo(*args, dynamo=True, **kwargs):
        assert dynamo, "the TorchScript exporter was called"
        return export(*args, dynamo=True, **kwargs)

    only_dynamo.__signature__ = inspect.signature(export)
    monkeypatch.setattr(torch.onnx, "export", only_dynamo)
