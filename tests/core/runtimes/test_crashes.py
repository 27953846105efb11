"""A crash of ONNX Runtime is a failed attempt, and never the end of the caller's process."""

import copy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import onnxport
from helpers import Net, assert_matches, export, operators
from onnxport import Axis, Input


@pytest.mark.parametrize("exporter", ["auto", "dynamo"])
@pytest.mark.parametrize("layer", [nn.EmbeddingBag, nn.Embedding])
def test_an_embedding_with_max_norm(layer, exporter):
    model = layer(50, 8, max_norm=1, norm_type=1.5).eval()
    fresh = copy.deepcopy(model)
    export(model, Input((Axis("batch"), 4), "int64", range=(0, 49)), exporter=exporter)
    assert torch.equal(model.weight, fresh.weight)
    assert_matches("model.onnx", fresh, torch.arange(48).reshape(12, 4))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_bags_of_one_length_need_no_loop(mode):
    model = nn.EmbeddingBag(50, 8, mode=mode).eval()
    export(model, Input((Axis("batch"), Axis("words", 4)), "int64", range=(0, 49)))
    assert "Loop" not in operators("model.onnx")
    assert_matches("model.onnx", model, torch.arange(48).reshape(8, 6))


def test_the_next_attempt_follows_a_crash(crash_runtime):
    crash_runtime(
        lambda path: onnx.load(path, load_external_data=False).opset_import[0].version < 18
    )
    model = Net().eval()
    assert export(model).exporter == "dynamo"
    assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))


def test_a_crash_on_every_attempt_is_an_error(crash_runtime):
    crash_runtime(lambda path: True)
    with pytest.raises(onnxport.OnnxportError, match=r"ONNX Runtime.*as it loaded the file"):
        export(Net(), exporter="torchscript")
    assert not Path("model.onnx").exists()


def test_the_child_finds_libraries_that_the_caller_put_on_its_path():
    """Outside the virtual environment, Python finds none of them by itself."""
    script = """if True:
        import site, sys
        for folder in sys.argv[1:]:
            site.addsitedir(folder)
        import onnxport, torch
        assert onnxport.export(torch.nn.Linear(3, 2), torch.randn(2, 3), "model.onnx").verified
    """
    command = [sys._base_executable, "-I", "-c", script, *sys.path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
