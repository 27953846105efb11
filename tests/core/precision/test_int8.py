"""The steps that make static int8 exact, each against what it replaces."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from helpers import Lambda, export, run_file
from onnxport import Input
from onnxport.graph import editing, store
from onnxport.precision.close_calls import CloseCalls
from onnxport.precision.float_layers import Block, Layer, growing_choices
from onnxport.precision.int8 import equalizing, room
from onnxport.precision.int8.static import StaticInt8
from onnxport.precision.rounding import Moments, rounded
from onnxport.precision.source import Source
from onnxport.probing.prober import Probe
from onnxport.report.text import rows_of
from onnxport.result import ProbeKind
from onnxport.runtimes.onnx_runtime import OnnxRuntime

IMAGE = Input((1, 3, 12, 12))


def uneven(inputs, outputs, size=3, **settings):
    """A convolution whose channels differ a hundredfold."""
    layer = nn.Conv2d(inputs, outputs, size, padding=size // 2, **settings)
    scales = torch.logspace(-2, 0, outputs)
    layer.weight.data *= scales.view(-1, 1, 1, 1)
    layer.bias.data *= scales
    return layer


class Mixed(nn.Module):
    """Every way in which a scale is passed on, shared, or must be taken out."""

    def __init__(self):
        super().__init__()
        self.stem, self.branch = uneven(3, 16), uneven(16, 16)
        self.depthwise, self.side = uneven(16, 16, groups=16), uneven(16, 8, 1)
        self.up, self.head = nn.ConvTranspose2d(24, 8, 2, 2), nn.Linear(8, 5)
        self.mix = nn.Linear(12, 4)

    def forward(self, x):
        stream = self.stem(x).relu()
        stream = (stream + self.branch(stream)).relu()
        gated = self.side(nn.functional.silu(stream))
        joined = torch.cat([self.depthwise(stream).relu(), gated], 1)
        up = self.up(nn.functional.max_pool2d(joined, 2)).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(up, 1).flatten(1)), self.mix(up), stream


def images(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 1, 3, 12, 12), np.float32)


def quantizer(model, symmetric=False, **settings):
    export(model.eval(), IMAGE, verify=False)
    source = Source.open(store.save(onnx.load("model.onnx"), Path("work/source.onnx")))
    feeds, runtime = [(x,) for x in images(16)], OnnxRuntime(is_isolated=False)
    return StaticInt8(source, feeds, runtime, symmetric, **settings)


def converted(static, kept=frozenset()):
    # The last kind of weights never saturates.
    return editing.save(static.settings()[-1].convert(kept), Path("work/int8.onnx"))


def test_equalizing_changes_no_result():
    static, (x,) = quantizer(Mixed()), images(1, seed=1)
    path = converted(static, static.nodes)
    assert sum("/scaled" in node.output[0] for node in onnx.load(path).graph.node) > 8
    for got, wanted in zip(run_file(path, x), run_file("model.onnx", x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


def test_the_quietest_channel_of_a_residual_stream_survives():
    path, (x,) = converted(quantizer(Mixed())), images(1, seed=1)
    got, wanted = (run_file(file, x)[2][:, 0] for file in (path, "model.onnx"))
    assert np.square(got - wanted).mean() < 0.01 * wanted.var()


def test_every_convolution_runs_in_the_runtimes_int8_kernel():
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "work/fused.onnx"
    onnxruntime.InferenceSession(converted(quantizer(Mixed())), options)
    fused = [node.op_type for node in store.load(Path("work/fused.onnx"), False).graph.node]
    assert fused.count("QLinearConv") == 4 and "QLinearAdd" in fused and "Conv" not in fused


def test_a_capped_relu_keeps_its_cap():
    model = nn.Sequential(uneven(3, 16), nn.ReLU6(), nn.Conv2d(16, 4, 1))
    model[0].weight.data *= 20
    static, (x,) = quantizer(model), images(1, seed=1)
    (got,), (wanted,) = run_file(converted(static), x), run_file("model.onnx", x)
    assert np.square(got - wanted).mean() < 1e-3 * wanted.var()
    in_float = converted(static, static.nodes)
    np.testing.assert_allclose(run_file(in_float, 9 * x), run_file("model.onnx", 9 * x), atol=1e-5)


def test_a_clip_below_zero_is_quantized():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Hardtanh(-4, -0.1), nn.Conv2d(16, 4, 1))
    path, (x,) = converted(quantizer(model)), images(1, seed=1)
    np.testing.assert_allclose(run_file(path, x), run_file("model.onnx", x), atol=0.05)


@pytest.mark.parametrize(("groups", "columns"), [(1, 200), (3, 40), (1, 1000)])
def test_compensated_rounding_beats_the_nearest_integers_on_fresh_inputs(groups, columns):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((12, groups * columns))
    rows = (rng.standard_normal((1200, 12)) @ mixing + 2).astype(np.float32)
    weights = rng.uniform(-1, 1, (groups, 8, columns)).astype(np.float32)
    steps, ones = (
        np.full(groups * 8, 1 / 127, np.float32),
        np.ones((groups, 1, columns), np.float32),
    )
    moments = Moments(groups, columns)
    moments.add(rows[:1000])

    def error(seen):
        found = rounded(weights, steps, 127, seen, ones)
        fresh = rows[1000:].reshape(-1, groups, columns)
        lost = np.einsum("ngc,goc->ngo", fresh, weights - found.integers / 127)
        return np.square(lost.reshape(len(fresh), -1) - found.mean_error).mean()

    assert error(moments) < error(None) / 4


def test_float_layers_come_in_islands_and_by_their_gain_for_the_time():
    layers = [Layer(str(number), frozenset()) for number in range(6)]
    costs, losses = [1, 1, 1, 1, 50, 1], [0, 10, 0.1, 10, 12, 0]
    blocks = [Block((layer,), cost, border=2) for layer, cost in zip(layers, costs, strict=True)]
    choices = ["".join(layer.name for layer in kept) for kept in growing_choices(blocks, losses, 5)]
    assert "0123" in choices and "13" not in choices
    assert all("4" not in kept for kept in choices[: choices.index("0123")])


def test_the_summary_gives_size_and_speed_and_says_when_nothing_is_gained():
    result = export(nn.Linear(64, 256), Input((1, 64)), precision="fp16")
    (trial,) = result.approximation.trials
    assert trial.speed > 0
    for speed, words in ((1.02, "no faster here (1.02 times"), (2.5, "2.5 times as fast")):
        object.__setattr__(trial, "speed", speed)
        assert words in (gain := dict(rows_of(result))["gain"]) and gain.startswith("0.5")


def test_silu_returns_to_float32_where_only_equalizing_saves_the_quiet_channels():
    model = nn.Sequential(uneven(3, 16), nn.SiLU(), nn.Conv2d(16, 8, 1))
    model[2].weight.data /= torch.logspace(-2, 0, 16).view(1, -1, 1, 1)
    np.save("samples.npy", images(32)[:, 0])
    fast, exact = export(
        model.eval(), IMAGE, precision="int8", samples="samples.npy"
    ).approximation.trials
    assert not fast.passed and exact.setting.endswith("SiLU in float32") and not exact.float_layers


def test_scales_pass_through_a_split():
    def halves(x):
        kept, passed = model.first(x).relu().split([6, 10], 1)
        return model.last(torch.cat([model.branch(passed), kept], 1)), kept

    model = Lambda(halves, first=uneven(3, 16), branch=uneven(10, 10), last=nn.Conv2d(16, 4, 1))
    model.last.weight.data[:, 10:] /= torch.logspace(-2, 0, 16)[:6].view(1, -1, 1, 1)
    static, (x,) = quantizer(model), images(1, seed=1)
    exact, wanted = run_file(converted(static, static.nodes), x), run_file("model.onnx", x)
    for got, expected in zip(exact, wanted, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    quietest = run_file(converted(static), x)[1][:, :2]
    assert np.square(quietest - wanted[1][:, :2]).mean() < 0.01 * wanted[1][:, :2].var()


def test_what_suits_the_cpu_changes_no_result():
    model, (x,) = nn.Sequential(nn.Conv2d(3, 16, 3)), images(1, seed=1)
    # Unsigned weights have no fast kernel, so this takes the first kind.
    suited = quantizer(model, for_cpu=True).settings()[0].convert(frozenset())
    assert "Pad" in [node.op_type for node in suited.graph]
    plain = quantizer(model).settings()[0].convert(frozenset())
    got, wanted = (run_file(editing.save(m, Path("work/int8.onnx")), x) for m in (suited, plain))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def error_on(path, inputs):
    """The share of the float32 file's variance that a file loses."""
    got, wanted = ([run_file(file, x)[0] for x in inputs] for file in (path, "model.onnx"))
    return np.square(np.subtract(got, wanted)).mean() / np.var(wanted)


def step_of(model, tensor):
    stored = editing.load(converted(quantizer(model))).graph.initializers
    (name,) = [name for name in stored if tensor in name and name.endswith("/step")]
    return stored[name].const_value.numpy()


def test_a_slight_last_layer_stores_int8_and_computes_in_float32():
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8))
    for for_cpu, source in ((False, "DequantizeLinear"), (True, "Flatten")):
        path = converted(quantizer(model, for_cpu=for_cpu))
        graph = editing.load(path).graph
        (head,) = [node for node in graph if node.op_type == "Gemm"]
        assert head.inputs[0].producer().op_type == source
        assert graph.initializers[f"{head.name}/weight/int8"].dtype.itemsize == 1
        assert error_on(path, images(2, seed=1)) < 1e-3


def residual(branch):
    def block(x):
        stream = model.stem(x).relu()
        return model.last((stream + model.branch(stream)).relu())

    model = Lambda(block, stem=nn.Conv2d(3, 32, 1), branch=branch, last=nn.Conv2d(32, 8, 1))
    return model


def test_a_branch_gets_no_steps_for_what_the_relu_cuts_off():
    branch = nn.Conv2d(32, 32, 1)
    branch.bias.data[0] = -1000
    assert error_on(converted(quantizer(residual(branch))), images(2, seed=1)) < 3e-3


def test_the_loudest_channels_of_a_branch_are_scaled_down(monkeypatch):
    branch = nn.Conv2d(32, 32, 1)
    branch.weight.data[1:] *= 0.1
    branch.bias.data[1:] *= 0.1
    branch.weight.data[0] = branch.weight.data[0].abs()

    model = residual(branch)
    narrowed = step_of(model, "branch/Conv_output")
    assert error_on("work/int8.onnx", images(2, seed=1)) < 3e-3
    monkeypatch.setattr(equalizing, "_NARROWINGS", (1,))
    assert narrowed < 0.7 * step_of(model, "branch/Conv_output")


@pytest.mark.parametrize(("bias", "least", "most"), [(-1.3, 1.4, 3), (3, 1, 1.05)])
def test_only_a_sparse_relu_gets_spare_room(monkeypatch, bias, least, most):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 4, 1))
    model[0].bias.data[:] = bias
    with_room = step_of(model, "Relu_output")
    monkeypatch.setattr(room, "_MOST_ROOM", 0)
    assert least <= with_room / step_of(model, "Relu_output") <= most


def test_a_classifier_is_ranked_on_its_close_calls_and_by_the_lead_of_the_best_class():
    rows = np.array([[[9, 0, 1, 2, -9]], [[3, 2.9, 0, 1, -9]], [[0, 1, 4, 2, -9]]], np.float32)
    probes = [Probe(ProbeKind.SAMPLE, "", {}, (), [row], [row.shape]) for row in rows]
    close = CloseCalls.among(probes)
    assert close.probes == [probes[1], probes[2], probes[0]]
    harmless, harmful = np.array([[1, 1, 1, 1, 5], [-0.2, 0, 0, 0, 0]], np.float32)
    losses = [close.loss(probes, [[row + error] for row in rows]) for error in (harmless, harmful)]
    assert losses[0] < 1e-9 and losses[1] > 1e-3


def test_a_residual_block_is_kept_whole():
    def block():
        inner = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(4)))
        return Lambda(lambda x: (x + inner(x)).relu(), inner=inner)

    blocks = quantizer(nn.Sequential(nn.Conv2d(3, 8, 1), block(), block())).blocks
    assert [len(each.layers) for each in blocks] == [1, 4, 4]
