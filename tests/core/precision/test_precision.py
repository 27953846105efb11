import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
import timm
import torch
from PIL import Image
from torch import nn

import onnxport
from helpers import NET_LINE, Lambda, Net, export, operators, record, run_file
from onnxport import Axis, Input, InputError, Model, VerificationError
from onnxport.comparing.measures import Pair, agreement
from onnxport.graph import packing
from onnxport.precision import fp16
from onnxport.precision.requirements import Requirement, constant_answer_passes

BATCH = Axis("batch", max=2)
"""The gate runs at dozens of sizes along an open axis, which these tests are not about."""
VECTORS, IMAGES = Input((BATCH, 64)), Input((BATCH, 3, 16, 16))


def convolutions():
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU()]
    for _ in range(3):
        layers += [nn.Conv2d(32, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, 4, 1))


def dense():
    return nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 256))


def stack(count=80, shape=(3, 16, 16), name="samples.npy"):
    values = np.random.default_rng(len(name)).standard_normal((count, *shape), np.float32)
    np.save(name, values)
    return values


def explained(path, model, values):
    expected = model(torch.from_numpy(values)).detach().numpy()
    (actual,) = run_file(path, values)
    return 1 - np.square(actual - expected).sum() / np.square(expected - expected.mean(0)).sum()


def missed(*arguments, **options):
    """The approximation of an export that must miss its gate."""
    with pytest.raises(VerificationError) as caught:
        export(*arguments, **options)
    found = caught.value.result.approximation
    assert not any(trial.passed for trial in found.trials)
    return found


def stored_types(path):
    return {t.name: t.data_type for t in onnx.load(path).graph.initializer}


def test_fp16_is_half_the_size_with_a_float32_interface_and_is_called_an_approximation():
    model = dense()
    whole = export(model, VECTORS).size_bytes
    result = export(model, VECTORS, precision="fp16")
    assert result.size_bytes < 0.55 * whole
    assert [info.dtype for info in (*result.inputs, *result.outputs)] == ["float32"] * 2
    assert not result.verified
    told = record("model.onnx")
    assert (told["status"], told["approximation"]["generated_samples"]) == ("approximation", True)
    assert explained("model.onnx", model, stack(9, (64,))) > 0.9999


def overflowing(kind):
    linear = nn.Linear(64, 8)
    function = {
        "cubes": lambda x: (linear(x) * 300).clamp(min=1e-6).pow(3).mean(1).pow(1 / 3),
        "a huge constant": lambda x: (
            (linear(x) - (x[:, :8] > 1).float() * 1e9).clamp(min=-2e8) / 1e8
        ),
    }[kind]
    return Lambda(function, linear=linear)


@pytest.mark.parametrize("kind", ["cubes", "a huge constant"])
def test_fp16_keeps_what_would_overflow_in_float32(kind):
    model = overflowing(kind)
    result = export(model, VECTORS, precision="fp16", trials=1)
    assert result.approximation.out_of_range
    assert onnx.TensorProto.FLOAT16 in stored_types("model.onnx").values()
    assert explained("model.onnx", model, stack(9, (64,))) > 0.999


def test_the_gate_sees_an_overflow_that_the_cpu_provider_hides(monkeypatch):
    monkeypatch.setattr(fp16, "out_of_range", lambda *_: frozenset())
    assert missed(overflowing("cubes"), VECTORS, precision="fp16", trials=1).precision == "fp16"


@pytest.mark.parametrize("symmetric", [False, True])
def test_static_int8_passes_its_gate_and_holds_on_fresh_data(symmetric):
    model = convolutions()
    stack()
    result = export(model, IMAGES, precision="int8", samples="samples.npy", symmetric=symmetric)
    found = result.approximation
    assert (found.quantization, found.calibration_samples, found.held_out_samples) == (
        "static",
        20,
        40,
    )
    assert result.size_bytes < 0.5 * found.float32_bytes
    assert explained("model.onnx", model, stack(7, name="fresh.npy")) > 0.99
    file = onnx.load("model.onnx")
    assert [entry.domain for entry in file.opset_import] == [""]
    values = {t.name: onnx.numpy_helper.to_array(t) for t in file.graph.initializer}
    pairs = [node for node in file.graph.node if node.op_type.endswith("uantizeLinear")]
    zeros = [values[node.input[2]] if node.input[2:] else np.int32(0) for node in pairs]
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros) == symmetric


def fragile():
    """The second layer's outputs ride on an offset, which no scale removes. The third does."""
    model = convolutions()
    with torch.no_grad():
        model[2].bias += 40
        model[4].bias -= 40 * model[4].weight.sum((1, 2, 3))
    return model


def test_the_sensitive_layers_stay_in_float32_until_the_gate_is_met():
    model, steps = fragile(), []
    stack()
    result = export(model, IMAGES, precision="int8", samples="samples.npy", progress=steps.append)
    first, *_, last = result.approximation.trials
    assert (first.passed, last.passed) == (False, True)
    # The first layer takes less time in float32 than the conversions around it would.
    assert last.float_layers == [f"/model/model.{number}/Conv" for number in (0, 2, 4)]
    assert explained("model.onnx", model, stack(7, name="fresh.npy")) > 0.99
    assert any(step.startswith("Trial 2") for step in steps)


def test_a_file_that_misses_the_gate_is_not_written_and_the_advice_works():
    model = convolutions()
    stack()
    Path("model.onnx").write_text("old")
    options = {"precision": "int8", "samples": "samples.npy", "trials": 3}
    with pytest.raises(VerificationError) as caught:
        export(model, IMAGES, min_agreement=0.999999, **options)
    assert Path("model.onnx").read_text() == "old"
    found = caught.value.result.approximation
    assert (len(found.trials), found.held_out_samples) == (3, 40)
    assert len(caught.value.message.splitlines()) == 1 + 3 and "best" in caught.value.message
    advice = caught.value.fix.split("--min-agreement ")[1]
    assert export(model, IMAGES, min_agreement=advice, **options).approximation


def test_the_gate_is_on_the_held_out_samples():
    stack()
    np.save("brighter.npy", stack(20, name="other.npy") * 8)
    options = {"precision": "int8", "samples": "samples.npy"}
    assert (
        missed(
            convolutions(), IMAGES, held_out="brighter.npy", trials=2, **options
        ).held_out_samples
        == 20
    )
    with pytest.raises(InputError, match="calibration"):
        export(convolutions(), IMAGES, held_out="samples.npy", **options)


def test_a_measure_that_any_answer_would_meet_is_not_the_whole_gate():
    model = nn.Sequential(fragile(), nn.Flatten(), nn.Linear(256, 3))
    model[2].bias.data[0] = 100
    stack()
    found = missed(
        Model(model, measure="top1"), IMAGES, precision="int8", samples="samples.npy", trials=1
    )
    assert found.trials[0].scores[0].value == 1 and found.trials[0].weakest.measure == "r2"


def test_a_file_that_never_gives_the_rare_class_would_not_pass():
    common, rare = np.array([[1.0, 0]]), np.array([[0, 1.0]])
    outputs = [rare if index % 50 == 7 else common for index in range(400)]
    assert constant_answer_passes(Requirement(0, "classes", "top1", 0.97), outputs)
    assert not constant_answer_passes(Requirement(0, "classes", "top1", 0.99), outputs)


def test_offsets_of_channels_do_not_hide_an_error_where_lengths_vary():
    rng, offsets = np.random.default_rng(0), np.array([0, 1000.0])
    outputs = [offsets + rng.standard_normal((1, length, 2)) for length in range(20, 30)]
    assert agreement("r2", [Pair(y, np.broadcast_to(offsets, y.shape)) for y in outputs]) < 0.1


def test_rows_that_calibration_saw_are_not_held_out_in_another_order():
    np.save("shuffled.npy", stack(8)[::-1])
    fixed = Input((Axis("batch", 4, dynamic=False), 3, 16, 16))
    with pytest.raises(InputError, match="calibration"):
        export(
            convolutions(), fixed, precision="int8", samples="samples.npy", held_out="shuffled.npy"
        )


def test_a_large_approximation_has_one_data_file_after_several_trials(monkeypatch):
    monkeypatch.setattr(packing, "SINGLE_FILE_LIMIT", 1000)
    stack()
    assert (
        len(export(fragile(), IMAGES, precision="int8", samples="samples.npy").approximation.trials)
        > 1
    )
    assert len(list(Path().glob("*.data"))) == 1


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("kind", ["transformer", "LSTM"])
def test_sequence_models_shrink(precision, kind):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    recurrent = nn.LSTM(64, 128, batch_first=True)
    model = layer if kind == "transformer" else Lambda(lambda x: recurrent(x)[0], lstm=recurrent)
    stack(64, (6, 64))
    inputs = Input((BATCH, 6, 64))
    result = export(model, inputs, precision=precision, samples="samples.npy")
    assert result.size_bytes < 0.65 * result.approximation.float32_bytes
    assert explained("model.onnx", model, stack(5, (6, 64))) > 0.99


def test_a_transposed_convolution_in_groups_stays_in_float32():
    stack()
    model = nn.Sequential(*convolutions()[:4], nn.ConvTranspose2d(32, 8, 2, 2, groups=2))
    export(model, IMAGES, precision="int8", samples="samples.npy")
    assert explained("model.onnx", model, stack(7, name="fresh.npy")) > 0.99


def test_a_model_with_nothing_to_convert_is_not_called_fp16():
    with pytest.raises(InputError, match="float32"):
        export(nn.Linear(64, 8).double(), Input(VECTORS.shape, "float64"), precision="fp16")


def test_a_candidate_that_crashes_the_runtime_misses_the_gate(crash_runtime):
    crash_runtime(lambda file: "Cast" in operators(file))
    (trial,) = missed(dense(), VECTORS, precision="fp16", trials=1).trials
    assert "runtime" in trial.problem and trial.weakest.value == 0


def test_every_output_is_held_to_the_gate():
    good, bad = convolutions(), fragile()
    model = Model(Lambda(lambda x: (good(x), bad(x)), good=good, bad=bad), measure="cosine")
    stack()
    (trial,) = missed(model, IMAGES, precision="int8", samples="samples.npy", trials=1).trials
    assert trial.weakest.output == "output_1"


def test_a_model_of_matrix_products_is_quantized_dynamically_without_samples():
    model = dense()
    result = export(model, VECTORS, precision="int8")
    assert result.approximation.quantization == "dynamic"
    # The first layer reads columns that nothing has shown.
    products = [op for op in operators("model.onnx") if op in ("Gemm", "MatMul", "MatMulInteger")]
    assert products == ["Gemm", "MatMulInteger"]
    assert explained("model.onnx", model, stack(9, (64,))) > 0.99


def test_a_layer_can_stay_out_of_dynamic_quantization():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8))
    with torch.no_grad():
        model[0].weight[0] *= 1e7  # Smoothing takes out only its square root.
        model[1].weight[:, 0] /= 1e7
    stack(80, (64,))
    result = export(model, VECTORS, precision="int8", samples="samples.npy")
    assert result.approximation.trials[-1].float_layers == ["/model/model.1/Gemm"]
    assert operators("model.onnx").count("MatMulInteger") == 2


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"precision": "int8"}, "--samples"),
        ({"precision": "int8", "opset": 11}, "--opset 13"),
        ({"precision": "fp16", "verify": False}, "--no-verify"),
        ({"symmetric": True}, "--precision int8"),
        ({"precision": "fp16", "measure": "dice"}, "--measure"),
        ({"provider": "cdua"}, "cuda"),
        ({"provider": "migraphx"}, "(?i)migraphx"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_what_cannot_work_is_refused(options, says):
    with pytest.raises(InputError, match=says):
        export(Net(), **options)
    assert not Path("model.onnx").exists()


def test_a_provider_that_would_leave_everything_to_the_cpu_is_an_error():
    # The CPU package ships this provider, which runs only operators of its own.
    with pytest.raises(InputError, match="AzureExecutionProvider"):
        export(Net(), provider="azure")


def test_int8_gives_the_same_bytes_in_another_process(net, cli):
    stack(40, (3, 32, 32))
    line = f"{NET_LINE} --precision int8 --min-agreement 0.5 --samples samples.npy -o"
    other = [sys.executable, "-m", "onnxport", *line.split(), "b.onnx"]
    for out in (
        cli(line, "a.onnx")[1],
        subprocess.run(other, capture_output=True, text=True).stdout,
    ):
        assert out.startswith("Approximation") and "20 held-out samples" in out
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    with pytest.raises(VerificationError, match="approximation"):
        onnxport.verify(
            "a.onnx", "generic", model="net.py:Net", weights="best.pt", input="1x3x32x32"
        )


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.5), ("fp16", 0.51)])
def test_a_trained_network_keeps_its_classes_on_photographs(precision, share):
    Path("photos").mkdir()
    photos = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    for index in range(24):
        Image.fromarray(photos[index % 3][2 * index :, 3 * index :]).save(f"photos/{index}.png")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    options = {"samples": "photos", "pixels": "imagenet", "input_format": "uint8-nhwc"}
    result = export(
        model, Input((BATCH, 3, 128, 128)), precision=precision, measure="top1", **options
    )
    assert result.size_bytes < share * result.approximation.float32_bytes
    cat = np.asarray(Image.fromarray(photos[0]).resize((128, 128)))
    assert run_file("model.onnx", cat[None])[0].argmax() in range(281, 286)  # ImageNet's cats


@pytest.mark.parametrize(
    ("measure", "expected", "actual", "value"),
    [
        ("top1", [[1, 0], [0, 1]], [[2, 1], [1, 0]], 0.5),
        ("cosine", [[1, 0], [3, 4]], [[0, 1], [6, 8]], 0.5),
        ("cosine", [[1, 0]], [[0, 0]], 0),
        ("dice", [[[[1, 1, -1, -1]]]], [[[[1, -1, 1, -1]]]], 0.5),
        ("r2", [[100], [102]], [[100], [101]], 0.5),
        ("r2", [[1], [2]], [[1], [np.nan]], 0),
    ],
)
def test_the_measures(measure, expected, actual, value):
    pair = Pair(np.array(expected, np.float32), np.array(actual, np.float32))
    assert agreement(measure, [pair]) == pytest.approx(value)


def test_bench_times_files_beside_the_model(cli, net):
    cli(f"{NET_LINE} -o a.onnx --dynamic 2=height")
    cli(f"{NET_LINE} -o fixed.onnx --static")
    model = NET_LINE.removeprefix("run")
    code, out, _ = cli(
        f"bench a.onnx fixed.onnx --batches 1,3 --threads 1 --seconds 0 --json {model}"
    )
    rows = json.loads(out)["rows"]
    assert code == 0
    assert {(row["name"], row["batch"]) for row in rows} == {
        *(("PyTorch", 1), ("a.onnx", 1), ("fixed.onnx", 1), ("PyTorch", 3), ("a.onnx", 3))
    }
    assert all(0 < row["median_ms"] <= row["p95_ms"] and row["calls"] >= 10 for row in rows)
    assert rows[1]["size_bytes"] == Path("a.onnx").stat().st_size
    assert "median ms" in cli("bench a.onnx --seconds 0 --axes height=9")[1]
    assert "no file has" in cli("bench a.onnx --axes width=9")[2]
    assert "not available" in cli("bench a.onnx --provider migraphx")[2]
