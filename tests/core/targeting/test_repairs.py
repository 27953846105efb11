"""Models that a real target lacks or gets wrong. The files are judged in that runtime itself."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from helpers import Lambda, assert_matches, export, operators, record, verify
from onnxport import Axis, Input, VerificationError
from onnxport.runtimes.protocol import active

pytestmark = pytest.mark.usefixtures("shared_targets")
OLD = "onnxruntime==1.17"
EVERY = ["openvino", "opencv", "web", OLD, "tensorrt"]
BATCH = Axis("batch", 2, max=3)
IMAGES = Input((BATCH, 3, Axis("height", 16, min=14, max=19), 20))


def packed(layer):
    def forward(x, lengths):
        sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, states = layer(sequences)
        return nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0], states

    inputs = Input((BATCH, 7, 5)), Input((BATCH,), "int64", range=(1, 7))
    return Lambda(forward, layer=layer), inputs, (torch.randn(3, 7, 5), torch.tensor([2, 7, 4]))


def on_images(function, **parts):
    return Lambda(function, **parts), IMAGES, (torch.randn(3, 3, 17, 20),)


def deformed():
    offsets, layer = nn.Conv2d(3, 18, 3, 2, 1), torchvision.ops.DeformConv2d(3, 4, 3, 2, 1)
    return on_images(lambda x: layer(x, offsets(x)), offsets=offsets, layer=layer)


def folded(x):
    patches = F.unfold(x, 3, padding=1, stride=2).tanh()
    return F.fold(patches, x.shape[2:], 3, padding=1, stride=2)


def volume():
    inputs = Input((BATCH, 2, 4, 5, 6)), Input((BATCH, 3, 4, 5, 3), range=(-1.3, 1.3))
    model = Lambda(lambda x, grid: F.grid_sample(x, grid, align_corners=False))
    return model, inputs, (torch.randn(3, 2, 4, 5, 6), torch.randn(3, 3, 4, 5, 3))


def filtered():
    model = Lambda(lambda x: torch.fft.irfft(torch.fft.rfft(x).conj(), x.shape[1]))
    return model, Input((BATCH, Axis("time", 300, min=298, max=303))), (torch.randn(3, 301),)


CASES = {
    "sequences": lambda: on_images(lambda x: torch.mul(*x.chunk(2, 3))),
    "antialiased": lambda: on_images(
        lambda x: F.interpolate(x, (7, 9), mode="bicubic", antialias=True)
    ),
    "padding by hand": lambda: packed(nn.LSTM(5, 6, batch_first=True, bidirectional=True)),
    "GridSample": volume,
    "DeformConv": deformed,
    "Col2Im": lambda: on_images(folded),
    "DFT": filtered,
    "ceil_mode": lambda: on_images(lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
}


@pytest.mark.parametrize("repair", CASES)
def test_a_model_is_repaired_for_every_target(repair, started):
    model, inputs, tensors = CASES[repair]()
    exporter = "dynamo" if repair in ("sequences", "antialiased", "GridSample") else "auto"
    result = export(model.eval(), inputs, target=EVERY, exporter=exporter)
    assert any(repair in text for text in result.repairs)
    verdicts = {check["target"]: check["verdict"] for check in record("model.onnx")["targets"]}
    assert verdicts.pop("tensorrt") in ("not run", "verified")
    assert verdicts == dict.fromkeys(EVERY[:4], "verified")

    assert_matches("model.onnx", model, *tensors)
    wanted = torch.utils._pytree.tree_leaves(model(*tensors))
    for name in EVERY[:4]:
        with active(started(name), Path("model.onnx")) as target:
            for got, tensor in zip(target.infer([t.numpy() for t in tensors]), wanted, strict=True):
                np.testing.assert_allclose(got, tensor.detach(), atol=1e-4)


@pytest.mark.parametrize("size", [48, 10, 224])
def test_a_target_that_rounds_otherwise_at_a_few_sizes_is_found_and_repaired(size, started):
    model = Lambda(lambda x: F.interpolate(x, (size, 4)))
    export(model, Input((1, 1, Axis("height", 32, min=8, max=300), 4)), target="openvino")
    with active(started("openvino"), Path("model.onnx")) as target:
        for height in range(8, 301):
            x = torch.randn(1, 1, height, 4)
            assert (target.infer([x.numpy()])[0] == model(x).numpy()).all(), height


def test_volumes_are_upsampled_and_channels_are_added_in_opencv():
    layer, mixing = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 1)

    def forward(x):
        y = layer(x) + mixing(F.adaptive_avg_pool2d(x, 1))
        return F.interpolate(y[:, None], scale_factor=2)

    model, inputs, tensors = on_images(forward, layer=layer, mixing=mixing)
    assert export(model, inputs, target="opencv").targets[0].verdict == "verified"
    assert_matches("model.onnx", model, *tensors)


def test_a_file_that_a_target_takes_is_not_rewritten():
    model, inputs, _ = CASES["Col2Im"]()
    export(model, inputs, target="web")
    assert "Col2Im" in operators("model.onnx")


def test_a_split_of_a_weight_is_blamed_and_repaired():
    fused = nn.Linear(4, 12)
    model = Lambda(lambda x: sum(x @ part.T for part in fused.weight.split(4)), fused=fused)
    export(model, Input((1, 4)), exporter="dynamo", optimize=False)
    with pytest.raises(VerificationError, match="operator SequenceAt"):
        verify("model.onnx", model, Input((1, 4)), target="tensorrt")
    assert export(model, Input((1, 4)), exporter="dynamo", target=["tensorrt", "opencv"]).verified


def test_verify_reports_each_target_and_changes_nothing():
    model, inputs, _ = CASES["ceil_mode"]()
    export(model, inputs)
    before = Path("model.onnx").read_bytes()
    with pytest.raises(VerificationError, match=r"is off by(?s:.*)operator AveragePool") as caught:
        verify("model.onnx", model, inputs, target=[OLD, "web"])
    checks = caught.value.result.targets
    assert [check.verdict for check in checks] == ["failed", "verified"]
    assert "1.17." in checks[0].runtime and not caught.value.result.verified
    assert Path("model.onnx").read_bytes() == before


class Determinant(nn.Module):
    def forward(self, x):
        return torch.det(x)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_what_has_no_other_form_fails_with_the_operator_the_module_and_the_line(exporter):
    model = nn.Sequential()
    model.first, model.volume, model.last = nn.Linear(3, 3), Determinant(), nn.Tanh()
    with pytest.raises(VerificationError, match="it lacks Det") as caught:
        export(model, Input((BATCH, 3, 3)), target="tensorrt", exporter=exporter)
    message = caught.value.message
    assert "operator Det" in message and ", in volume" in message and "torch.det(" in message
    assert not Path("model.onnx").exists()


def test_each_path_is_forced_on_the_target():
    def rarely(x):
        return F.avg_pool2d(x, 3, 2, 1, ceil_mode=True) if x.mean() > 1e4 else x[..., :9, :11]

    result = export(Lambda(rarely), Input((1, 3, 16, 20)), target=OLD)
    assert any("ceil_mode" in text for text in result.repairs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :, : int(x.shape[2] * 0.7)],
        lambda x: F.interpolate(x, scale_factor=0.7, recompute_scale_factor=True),
        lambda x: x.sort(dim=2, stable=True)[1],
    ],
    ids=["a share of a size", "a scale", "a stable sort"],
)
def test_a_file_for_the_web_runs_in_the_webgpu_bundle_at_every_size(function, started):
    model = Lambda(function)
    export(model, Input((1, 1, Axis("height", 32, min=8, max=200), 4)), target="web")
    with active(started("web"), Path("model.onnx")) as target:
        for height in range(8, 201, 2):
            x = torch.randn(1, 1, height, 4)
            np.testing.assert_array_equal(target.infer([x.numpy()])[0], model(x))


def test_a_model_s_own_float64_is_not_narrowed_for_the_web():
    model, inputs = Lambda(lambda x: ((x.double() + 1e9).sin() * 2).float()), Input((1, 4))
    with pytest.raises(VerificationError, match=r"WebGPU bundle(?s:.*)web-wasm"):
        export(model, inputs, target="web")
    assert export(model, inputs, target="web-wasm").targets[0].verdict == "verified"
