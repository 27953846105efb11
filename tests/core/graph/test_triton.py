"""The config is parsed with Triton's own schema."""

import errno
import importlib.util
import itertools
import os
from pathlib import Path

import onnxruntime
import pytest
from google.protobuf import text_format

import onnxport
from helpers import IMAGES, Lambda
from unseen.stateful import Blocks, DelayLine


@pytest.fixture(scope="module")
def schema():
    # By path, since importing its package needs gRPC.
    package = Path(importlib.util.find_spec("tritonclient").origin).parent
    spec = importlib.util.spec_from_file_location(
        "schema", package / "grpc" / "model_config_pb2.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def served(schema, function, **options):
    onnxport.export(Lambda(function), IMAGES, "net.onnx", triton="models", **options)
    assert Path("models/net/1/model.onnx").read_bytes() == Path("net.onnx").read_bytes()
    return text_format.Parse(Path("models/net/config.pbtxt").read_text(), schema.ModelConfig())


def test_a_batched_model(schema):
    name = 'a"b\\ é\n}'
    config = served(
        schema,
        lambda x: {"map": x * 2, name: x.flatten(1).argmax(1)},
        dynamic=["2=height", "batch,1..32"],
    )
    assert (config.name, config.platform, config.max_batch_size) == ("net", "onnxruntime_onnx", 32)
    assert (config.input[0].data_type, config.input[0].dims) == (schema.TYPE_FP32, [3, -1, 16])
    label = config.output[1]
    assert (label.name, label.data_type, label.dims) == (name, schema.TYPE_INT64, [1])
    assert label.HasField("reshape") and not label.reshape.shape


@pytest.mark.parametrize(
    ("options", "dims"), [({"static": True}, [1, 3, 16, 16]), ({}, [-1, 3, 16, 16])]
)
def test_a_model_that_triton_must_not_batch(schema, options, dims):
    config = served(schema, lambda x: x.mean(0), **options)
    assert (config.max_batch_size, config.input[0].dims) == (0, dims)


def test_a_size_that_the_runtime_infers_is_not_left_open(schema):
    def sum_of_selected(x):
        rows = x.reshape(-1, 16)
        return rows[rows[:, 0] > 0].sum(0), rows[rows[:, 0] > 0]

    config = served(schema, sum_of_selected)
    session = onnxruntime.InferenceSession("net.onnx")
    reported = [[n if isinstance(n, int) else -1 for n in o.shape] for o in session.get_outputs()]
    assert [list(output.dims) for output in config.output] == reported == [[16], [-1, 16]]


@pytest.mark.parametrize("existing", ["models/net/1/model.onnx", "models/net/config.pbtxt"])
def test_no_clobber_covers_the_repository(schema, write, existing):
    write(existing, "old")
    with pytest.raises(onnxport.InputError, match="exists"):
        served(schema, lambda x: x * 2, clobber=False)
    assert [str(path) for path in Path().rglob("*") if path.is_file()] == [existing]
    assert Path(existing).read_text() == "old"


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_full_disk_at_any_file_replaces_none(schema, monkeypatch, failing):
    served(schema, lambda x: x * 2)

    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    def fsync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    before, calls = files(), itertools.count(1)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(onnxport.InputError, match="No space left"):
        served(schema, lambda x: x.sum(1))
    assert files() == before


def test_state_is_implicit_and_starts_as_the_model_does(schema):
    model = DelayLine()
    onnxport.export(model, model.inputs, "net.onnx", triton="models")
    config = text_format.Parse(Path("models/net/config.pbtxt").read_text(), schema.ModelConfig())
    assert (len(config.input), len(config.output), config.max_batch_size) == (1, 1, 0)
    older = config.sequence_batching.state[1]
    assert (older.input_name, older.output_name) == ("state.older", "next.older")
    start = Path("models/net/initial_state", older.initial_state[0].data_file)
    assert start.read_bytes() == model.older.numpy().tobytes()


def test_a_state_that_starts_with_the_batch_is_batched(schema):
    onnxport.export(Blocks(), Blocks.inputs, "net.onnx", triton="models")
    config = text_format.Parse(Path("models/net/config.pbtxt").read_text(), schema.ModelConfig())
    tail = config.sequence_batching.state[0]
    assert config.max_batch_size and tail.dims == tail.initial_state[0].dims == [2, 2]
    assert tail.initial_state[0].zero_data
