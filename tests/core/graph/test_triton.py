"""The config is parsed with Triton's own schema."""

import importlib.util
from pathlib import Path

import pytest
from google.protobuf import text_format

import onnxport
from helpers import IMAGES, Lambda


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
