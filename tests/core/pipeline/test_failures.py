"""What a failed export says and leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from helpers import NET_LINE, Net, export, record, run_file
from onnxport import Axis, Input, InputError, VerificationError


class WrongWhenExported(nn.Module):
    """Its layer is large enough to be kept as external data between the stages."""

    def __init__(self, marker=None):
        super().__init__()
        self.linear, self.marker = nn.Linear(64, 64), marker

    def forward(self, x):
        if torch.onnx.is_in_onnx_export():
            return self.linear(x) + 1 if self.marker is None else self.linear(x)
        return self.linear(x if self.marker is None else x.masked_fill(x == self.marker, 0))


def test_a_kept_file_has_its_weights_and_the_flag_is_not_advised_again():
    model, vectors = WrongWhenExported(), Input((Axis("batch"), 64))
    with pytest.raises(VerificationError, match="--keep-failed"):
        export(model, vectors, exporter="torchscript")
    with pytest.raises(VerificationError) as caught:
        export(model, vectors, exporter="torchscript", keep_failed="kept/bad.onnx")
    assert "--keep-failed" not in str(caught.value)
    assert [path.name for path in Path("kept").iterdir()] == ["bad.onnx"]
    assert record("kept/bad.onnx")["status"] == "rejected"
    x = torch.randn(3, 64)
    np.testing.assert_allclose(run_file("kept/bad.onnx", x)[0], model(x).detach() + 1, atol=1e-5)


@pytest.mark.parametrize("name", ["epoch=3.npy", "batch=9.npy"])
def test_a_failing_sample_is_not_taken_for_a_size_by_its_name(name):
    np.save(name, np.full((2, 64), 7, np.float32))
    with pytest.raises(VerificationError, match=f"is wrong on sample {name}") as caught:
        export(
            WrongWhenExported(7), Input((Axis("batch"), 64)), samples=name, exporter="torchscript"
        )
    assert "--dynamic" not in caught.value.fix


@pytest.mark.parametrize("axis", ["samples", "sample"])
def test_an_axis_is_not_counted_as_samples_by_its_name(cli, net, axis):
    line = f"{NET_LINE} --dynamic 2={axis}"
    assert "of them samples" not in cli(line)[1]
    assert "of them samples" not in cli("inspect model.onnx")[1]
    np.save("one.npy", np.ones((3, 32, 32)))
    assert ", 1 of them samples," in cli(f"{line} --samples one.npy --report r.json")[1]
    kinds = {p["kind"] for p in json.loads(Path("r.json").read_text())["verification"]["probes"]}
    assert kinds == {"values", "size", "sample", "extreme"}


def test_an_error_after_the_verification_keeps_its_findings():
    with pytest.raises(InputError, match="needs real inputs") as caught:
        export(Net(), precision="int8")
    result = caught.value.result
    assert result.verification.probes and result.inputs and not result.verified


def test_verify_compares_a_file_whose_recipe_exports_without_verifying(cli, net):
    assert cli(f"{NET_LINE} --no-verify --save-recipe quick.yaml")[0] == 0
    assert cli("verify model.onnx --recipe quick.yaml")[0] == 0
    torch.save(Net().state_dict(), "best.pt")
    assert cli("verify model.onnx --recipe quick.yaml")[0] == 1
