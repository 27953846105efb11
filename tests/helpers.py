import base64
import inspect
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import onnxport
from onnxport import Axis, Input, api
from onnxport._support.context import RunContext
from onnxport.building.prepared import prepare_model
from onnxport.building.weights.unpickle import FLAWED_UNPICKLER
from onnxport.host.host import Host
from onnxport.pipeline.runs import execute


class Net(nn.Module):
    def __init__(self, classes=5):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(8, classes)
        self.norm.running_mean.normal_(0, 0.2)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, images):
        return self.head(self.norm(self.conv(images)).relu().mean((2, 3)))


NET_SOURCE = f"import torch\nfrom torch import nn\n\n\n{inspect.getsource(Net)}"
NET_LINE = "run --plugin generic --model net.py:Net --weights best.pt --input images:1x3x32x32"
IMAGES = Input((Axis("batch"), 3, 16, 16))


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*inputs)


def needs_dynamo(x):
    """The TorchScript exporter translates none of torch's primitives."""
    return torch.ops.prims.erf(x)


def export(model, inputs=IMAGES, **options):
    return onnxport.export(model, inputs, "model.onnx", **options)


def verify(path, model, inputs=IMAGES, **options):
    """`onnxport.verify` for a model in memory."""
    host = Host(api._in_memory(model, inputs))
    return execute(host, onnxport.Options._parse(options), RunContext(), Path(path))


def prepared(model, inputs=IMAGES, **options):
    """The first stage alone, as a context manager."""
    return prepare_model(Host(api._in_memory(model, inputs)), onnxport.Options._parse(options))


def prepared_by(plugin, **options):
    """The first stage alone for a plugin's model, which gives its steps without an export."""
    host = Host.load(plugin, ())
    return prepare_model(host, host.options_class._parse(options))


def notices(result):
    """Without the warning that every pickled checkpoint brings on an old torch."""
    return [notice for notice in result.notices if notice != FLAWED_UNPICKLER]


def run_file(path, *arrays):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def assert_matches(path, model, *tensors, tolerance=1e-4):
    """Assert that the file gives the model's dtypes, shapes and values.

    This oracle shares no code with the verifier.
    """
    actual = run_file(path, *tensors)
    with torch.no_grad():
        returned = model.eval()(*(tensor.clone() for tensor in tensors))
    expected = [leaf for leaf in torch.utils._pytree.tree_leaves(returned) if leaf is not None]
    assert len(actual) == len(expected)
    for got, tensor in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (tensor.numpy().dtype, tuple(tensor.shape))
        if _is_plainly_close(got, tensor.numpy(), tolerance):
            continue
        wanted = tensor.numpy().astype(np.float64)
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=0, atol=tolerance * size)


def assert_streams_alike(path, model, calls, tolerance=1e-4):
    """Assert that the file, fed its own state, follows the model from call to call."""
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    pairs, state = record(path)["state"], {}
    dtypes = {info["name"]: info["dtype"] for info in record(path)["inputs"]}
    for pair in pairs:
        shape = [1 if isinstance(size, str) else size for size in pair["shape"]]
        values = np.frombuffer(base64.b64decode(pair["data"]), dtypes[pair["input"]])
        state[pair["input"]] = (
            values.reshape(shape) if values.size else np.zeros(shape, values.dtype)
        )
    (name,) = dtypes.keys() - state.keys()
    for x in calls:
        arrays = session.run(None, {name: x.numpy(), **state})
        outputs = dict(zip((value.name for value in session.get_outputs()), arrays, strict=True))
        state = {pair["input"]: outputs.pop(pair["output"]) for pair in pairs}
        with torch.no_grad():
            wanted = model(x.clone()).numpy()
        (got,) = outputs.values()
        assert got.shape == wanted.shape
        np.testing.assert_allclose(
            got, wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1)
        )


def _is_plainly_close(got, wanted, tolerance):
    """Make the same test for finite float32 values, many times faster on large outputs."""
    if got.dtype != np.float32 or not got.size:
        return False
    with np.errstate(all="ignore"):
        return np.abs(got - wanted).max() < tolerance * np.abs(wanted).max() < np.inf


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def record(path):
    return json.loads(metadata(path)["onnxport"])


def with_step_changed(path, kind, **settings):
    """Write a copy of the file whose step of that kind has other settings, and return its path."""
    model = onnx.load(path)
    entry = next(entry for entry in model.metadata_props if entry.key == "onnxport_steps")
    document = json.loads(entry.value)
    next(step for step in document["steps"] if step["kind"] == kind).update(settings)
    entry.value = json.dumps(document)
    onnx.save(model, "changed.onnx")
    return Path("changed.onnx")


def interface(path):
    graph = onnx.load(path).graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def quick_output(line):
    """Of a command that must import nothing heavy."""
    command = [sys.executable, "-X", "importtime", "-m", "onnxport", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "onnx", "numpy", "fastreid", "monai", "mmengine", "ultralytics"}
    return done.stdout
