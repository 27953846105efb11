"""Takes the TorchScript tracer and its ONNX exporter out of torch, as a later release will."""

import inspect
import sys

import pytest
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
    "torch.onnx:": ["register_custom_op_symbolic", "unregister_custom_op_symbolic", "utils"],
}
MODULES = ["torch.onnx.utils", "torch.onnx._internal.torchscript_exporter.utils"]


def remove_torchscript(monkeypatch):
    # dynamo wraps the tracer's functions when it is first used, so that must happen before.
    torch.compile(lambda: None)
    for owner, names in REMOVED.items():
        for name in names:
            monkeypatch.delattr(optional(owner), name, raising=False)
    # `torch.compile` still looks these up, so they stay and raise.
    for name in ("trace", "trace_module", "_get_trace_graph"):
        monkeypatch.setattr(torch.jit._trace, name, lambda *_, **__: pytest.fail("it traced"))
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, None)
    export = torch.onnx.export

    def only_dynamo(*args, dynamo=True, **kwargs):
        assert dynamo, "the TorchScript exporter was called"
        return export(*args, dynamo=True, **kwargs)

    only_dynamo.__signature__ = inspect.signature(export)
    monkeypatch.setattr(torch.onnx, "export", only_dynamo)
