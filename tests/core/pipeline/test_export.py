import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnxport
from helpers import (
    IMAGES,
    Lambda,
    Net,
    assert_matches,
    export,
    interface,
    metadata,
    operators,
    record,
    run_file,
)
from onnxport import Axis, ExportError, Input, InputError, Inputs, Model, VerificationError
from onnxport.graph import packing


@pytest.mark.parametrize(
    ("exporter", "opset", "ir_version"),
    [
        ("torchscript", 9, 4),
        ("torchscript", 11, 6),
        ("auto", 17, 8),
        ("dynamo", 18, 8),
        ("auto", 21, 10),
    ],
)
def test_the_file_has_the_opset_asked_for_and_is_clean(exporter, opset, ir_version):
    model = Net()
    result = export(model, exporter=exporter, opset=opset)
    file = onnx.load("model.onnx")
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", opset)]
    assert (result.opset, file.ir_version) == (opset, ir_version)
    assert interface("model.onnx") == {"input": ["batch", 3, 16, 16], "output": ["batch", 5]}
    assert not {"BatchNormalization", "Constant", "ATen"} & set(operators("model.onnx"))
    assert [path.name for path in Path().iterdir()] == ["model.onnx"]
    assert str(Path(__file__).parents[2]).encode() not in Path("model.onnx").read_bytes()
    assert_matches("model.onnx", model, torch.randn(7, 3, 16, 16))


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_the_same_call_gives_the_same_bytes(exporter):
    model = Net()
    for path in ("a.onnx", "sub/b.onnx"):
        onnxport.export(model, IMAGES, path, exporter=exporter)
    assert Path("a.onnx").read_bytes() == Path("sub/b.onnx").read_bytes()


def test_an_opset_that_is_too_old_is_an_error_with_the_one_that_works():
    with pytest.raises(ExportError, match=r"tril(?s:.*)test_export\.py(?s:.*)--opset 14"):
        export(Lambda(lambda x: x.tril()), opset=11, exporter="torchscript")


@dataclass
class Prediction:
    logits: torch.Tensor
    extras: dict


def structured(x):
    return Prediction(x.mean((2, 3)), {"peak": x.amax((1, 2, 3)), "none": None})


def test_outputs_keep_their_names_and_can_be_chosen_and_renamed():
    assert [o.name for o in export(Lambda(structured)).outputs] == ["logits", "extras_peak"]
    export(Lambda(structured), outputs="extras_peak", output_names="top", input_names="x")
    assert interface("model.onnx") == {"x": ["batch", 3, 16, 16], "top": ["batch"]}


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, ids, unused=None, mask=None, scale=1):
        return (self.table(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) * scale


def test_inputs_bind_by_name_and_an_unused_one_stays_and_is_reported():
    shape = (Axis("batch"), Axis("length", 6))
    inputs = {
        "mask": Input(shape, "int64", padding_mask=True),
        "unused": Input((1,)),
        "ids": Input(shape, "int64"),
    }
    module = Masked()
    result = export(Model(module, constants={"scale": 3}), inputs)
    assert result.verification.unused_inputs == ["unused"]
    assert result.inputs[2].range == (0, 49)
    ids, mask = torch.tensor([[49, 3, 0]]), torch.tensor([[1, 1, 0]])
    (got,) = run_file("model.onnx", mask, np.zeros(1, np.float32), ids)
    np.testing.assert_allclose(got, module(ids, mask=mask, scale=3).detach(), rtol=1e-5)


def test_coupled_inputs_and_a_derived_output_axis():
    boxes = Axis("boxes", 4)

    def sampler(drawn, rng):
        return {"order": rng.permutation(len(drawn["order"]))}

    def pairs(relations, order):
        assert order.unique().numel() == order.numel()
        return relations[order].reshape(-1, 2)

    inputs = {"relations": Input((boxes, boxes, 2)), "order": Input((boxes,), "int64")}
    model = Model(Lambda(pairs), outputs={"edges": {0: "num_edges"}}, metadata={"labels": ["a"]})
    export(model, Inputs(inputs, sampler=sampler))
    assert interface("model.onnx")["edges"] == ["num_edges", 2]
    assert metadata("model.onnx")["labels"] == '["a"]'


@pytest.mark.parametrize(
    "dtype",
    [
        "float16",
        "bfloat16",
        "float64",
        "int8",
        "uint8",
        "int16",
        "int32",
        "uint16",
        "uint64",
        "bool",
    ],
)
def test_inputs_of_any_dtype(dtype):
    result = export(Lambda(lambda x: x.float() * 2), Input((Axis("batch"), 9), dtype))
    assert result.verified
    assert result.inputs[0].dtype == dtype


def test_a_complex_input_becomes_pairs_of_reals():
    export(Lambda(lambda z: (z * z).abs()), Input((Axis("batch"), 3), "complex64"))
    (got,) = run_file("model.onnx", np.full((1, 3, 2), [3, 4], np.float32))
    np.testing.assert_allclose(got, 25, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_exported_in_float32_and_left_as_it_was(dtype):
    model = Net().to(dtype)
    assert export(model).outputs[0].dtype == "float32"
    assert model.conv.weight.dtype == dtype


def test_a_float16_model_with_float16_inputs_stays_float16():
    result = export(Net().half(), Input((Axis("batch"), 3, 16, 16), "float16"))
    assert result.outputs[0].dtype == "float16"


def test_sizes_that_the_model_rejects_are_left_out_and_the_multiple_is_recorded():
    model = Lambda(lambda x: x + x[:, :, ::8].repeat_interleave(8, 2))
    height = export(model, dynamic="2=height").axes[1]
    assert height.multiple == 8
    assert 17 in height.rejected_by_model
    assert {8, 24, 32} <= set(height.verified)


def test_an_axis_with_no_other_size_is_not_verified():
    model = Lambda(lambda x: x.view(1, 768))
    with pytest.raises(VerificationError, match=r"no other size(?s:.*)--static"):
        export(model)
    assert export(model, static=True).inputs[0].shape == [1, 3, 16, 16]


def test_a_frozen_aspect_is_found_though_the_area_is_the_same():
    def scramble(x):
        sides = (16, 16) if torch.jit.is_tracing() else x.shape[2:]
        return x.flatten(2).view(-1, 3, *sides).cumsum(3).flatten(2)

    with pytest.raises(VerificationError, match="is wrong at"):
        export(Lambda(scramble), dynamic=["2=h", "3=w"], exporter="torchscript")


@pytest.mark.parametrize(
    "condition",
    [
        lambda h, w: h > 300 and w > 200,
        lambda h, w: min(h, w) >= 128,
        lambda h, w: (h, w) == (224, 224),
        lambda h, w: (h > 100) & (w > 100),
        lambda h, w: int(h) > 100 and int(w) > 100,
    ],
)
def test_a_condition_that_needs_two_axes_at_once_is_found(condition):
    model = Lambda(lambda x: x * 2 if condition(*x.shape[1:]) else x * 3)
    export(model, Input((1, Axis("h", 8), Axis("w", 8))), exporter="torchscript")
    for size in ((8, 8), (224, 224), (224, 100), (100, 224), (301, 201), (128, 128)):
        assert_matches("model.onnx", model, torch.randn(1, *size))


def test_a_range_past_the_embedding_table_is_bad_input():
    with pytest.raises(InputError, match="end it at 19"):
        export(nn.Embedding(20, 4), Input((Axis("batch"), 5), "int64", range=(0, 20)))


def test_samples_are_probes_and_can_expose_what_noise_does_not():
    class OnlyInPython(nn.Module):
        def forward(self, x):
            return x * 2 if torch.jit.is_tracing() else torch.where(x == 7, 0, x * 2)

    Path("samples").mkdir()
    np.save("samples/plain.npy", np.ones((3, 16, 16)))
    result = export(OnlyInPython(), samples="samples")
    assert "sample plain.npy" in [probe.label for probe in result.verification.probes]
    np.savez("samples/sevens.npz", input=np.full((2, 3, 16, 16), 7))
    with pytest.raises(VerificationError, match=r"sample sevens\.npz"):
        export(OnlyInPython(), samples="samples", exporter="torchscript")


def test_a_sample_of_another_shape_is_bad_input():
    np.save("big.npy", np.ones((1, 3, 20, 16)))
    with pytest.raises(InputError, match=r"\[1, 3, 20, 16\](?s:.*)--dynamic"):
        export(Net(), samples="big.npy")


def test_without_verification_the_file_says_so():
    result = export(Net(), verify=False, optimize=False)
    assert not result.verified
    assert record("model.onnx")["status"] == "unverified"
    assert interface("model.onnx")["output"] == ["batch", 5]


def test_the_caller_is_left_as_it_was():
    model = Net().train()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    before = torch.get_rng_state(), random.getstate(), list(sys.path)
    export(model, torch.ones(1, 3, 16, 16))
    export(model, random_weights=True)
    assert model.training and model.norm.training
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), sys.path) == before[1:]


def test_random_weights_bring_a_dead_block_to_life():
    model = Net()
    nn.init.zeros_(model.norm.weight)
    with pytest.raises(VerificationError, match="ignores its input"):
        export(model)
    export(model, random_weights=True, seed=3)
    assert record("model.onnx")["weights"] == {"source": "random", "seed": 3}


def test_a_large_model_gets_one_data_file_which_is_replaced_with_it(monkeypatch):
    monkeypatch.setattr(packing, "SINGLE_FILE_LIMIT", 1000)
    for _ in range(2):
        model = Net(classes=200)
        export(model)
        assert len(list(Path().glob("*.data"))) == 1
        assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))
