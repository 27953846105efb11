import math

import onnx
import pytest
import torch
from torch import nn

import onnxport
from helpers import Lambda, Net, assert_matches, export, operators, record, run_file, verify
from onnxport import Axis, Input
from onnxport.branching import paths, tree
from onnxport.pipeline import search

ROWS = Input((Axis("batch", 2), 6))


class RescalesBytes(Net):
    def forward(self, images):
        if images.max() > 5000:
            images = images / 255
        return super().forward(images)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.low, self.middle, self.high = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, x):
        level, y = x.mean().item(), self.stem(x)
        if level < -30:
            return self.low(y)
        elif level < 30:
            return self.middle(y.tanh())
        return self.high(y)[:, :3]


def exits_early(x):
    if not (x > 0).any():
        return x.new_zeros(x.shape[0], 6)
    return x / x[x > 0].mean()


def halves_until_small(x):
    while x.abs().max() > 5000:
        x = x / 2
    return x


def test_a_branch_keeps_the_network_outside_the_if():
    model = RescalesBytes()
    result = export(model)
    assert operators("model.onnx").count("If") == operators("model.onnx").count("Conv") == 1
    assert "joined 2 paths with If, for test_value_branches.py:" in result.repairs[-1]
    for batch, scale in ((1, 1), (3, 4999), (5, 9000)):
        assert_matches("model.onnx", model, torch.rand(batch, 3, 16, 16) * scale)


def test_each_path_may_have_its_own_weights_and_shape():
    model = Experts()
    export(model, ROWS, exporter="torchscript")
    matrices = [t for t in onnx.load("model.onnx").graph.initializer if t.dims == [6, 6]]
    assert len(matrices) == 4
    for level in (-50, 0, 50):
        assert_matches("model.onnx", model, torch.randn(5, 6) + level)


def test_a_path_that_would_fail_on_the_others_inputs():
    export(Lambda(exits_early), ROWS)
    for x in (torch.randn(4, 6), -torch.rand(3, 6)):
        assert_matches("model.onnx", Lambda(exits_early), x)


def test_the_record_tells_a_forced_path_from_a_taken_one():
    model = Lambda(lambda x: x.sin() if x[0, 0] == 0.125 else x.tanh())
    export(model, ROWS)
    by_outcome = {
        path["decisions"][0].split()[-1]: path
        for path in record("model.onnx")["verification"]["paths"]
    }
    assert by_outcome["false"]["taken_by"] > 0
    assert by_outcome["true"]["taken_by"] == 0 < by_outcome["true"]["forced_on"]
    assert_matches("model.onnx", model, torch.tensor([[0.125, 1, 2, 3, 4, 5]]))


def test_a_fault_on_a_path_that_no_probe_takes_is_found(monkeypatch):
    joined = tree.PathTree.joined

    def spoilt(self, graphs, names):
        model = joined(self, graphs, names)
        (branch,) = [node for node in model.graph.node if node.op_type == "If"]
        for node in onnx.helper.get_node_attr_value(branch, "then_branch").node:
            node.op_type = "Cos" if node.op_type == "Sin" else node.op_type
        return model

    monkeypatch.setattr(tree.PathTree, "joined", spoilt)
    monkeypatch.setattr(search, "may_lift", lambda analysis: False)
    model = Lambda(lambda x: x.sin() if x[0, 0] == 0.123 else x.tanh())
    with pytest.raises(onnxport.VerificationError, match="Forced down the path"):
        export(model, ROWS, exporter="torchscript")


def test_a_wrong_condition_is_found_though_no_probe_meets_it():
    def rare(x):
        # The offset reaches the file's condition alone.
        offset = 100 if torch.onnx.is_in_onnx_export() else 0
        return -x if x[0, 0] + offset == 0.123 else x

    with pytest.raises(onnxport.VerificationError, match="a condition is wrong"):
        export(Lambda(rare), ROWS, exporter="torchscript")


def test_too_many_paths_are_refused_if_they_cannot_be_lifted(monkeypatch):
    def centred(x):
        low, high = (x.mean() if x[0, n] > 0 else None for n in range(2))
        return x - (low or 0) * (1 if high is None else high)

    monkeypatch.setattr(paths, "MAX_PATHS", 2)
    with pytest.raises(onnxport.VerificationError, match="more than 2 paths"):
        export(Lambda(centred), ROWS, exporter="torchscript")


def test_a_loop_whose_length_depends_on_the_data_is_lifted():
    result = export(Lambda(halves_until_small), ROWS, exporter="torchscript")
    shape = [getattr(size, "size", size) for size in ROWS.shape]
    for scale in (1e-3, 1, 1e6):
        assert_matches(result.path, Lambda(halves_until_small), torch.randn(shape) * scale)


def test_fp16_keeps_every_path():
    model = Experts()
    export(model, ROWS, precision="fp16", exporter="torchscript")
    for level in (-50, 0, 50):
        x = torch.randn(5, 6) + level
        (got,) = run_file("model.onnx", x)
        torch.testing.assert_close(torch.tensor(got), model(x).detach(), rtol=0.01, atol=0.1)


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 64), nn.Linear(64, 64)

    def forward(self, x):
        y = self.first(x / 300)
        if x.min() > 280:
            y = y * x.square().mean() / 9e4
        return self.last(y)


def test_fp16_does_not_overflow_on_a_rare_path():
    model = Energy()
    result = export(model, Input(ROWS.shape, range=(-300, 300)), precision="fp16")
    assert any("paths that its inputs take" in notice for notice in result.notices)
    x = torch.rand(2, 6) * 10 + 290
    assert_matches("model.onnx", model, x, tolerance=1e-2)


def test_int8_sorts_the_nodes_that_a_branch_reads():
    layers = nn.Linear(6, 64), nn.Linear(64, 64)

    def forward(x):
        y = layers[0](x).relu()
        return layers[1](y.sqrt() if x.max() > 50 else y)

    model = Lambda(forward, layers=nn.ModuleList(layers))
    export(model, ROWS, precision="int8")
    assert_matches("model.onnx", model, torch.rand(3, 6) * 99, tolerance=0.05)


def test_outputs_are_joined_by_key():
    def forward(x):
        return {"b": x.sin(), "a": x / 255} if x.max() > 50 else {"a": x * 2, "b": x.cos()}

    result = export(Lambda(forward), ROWS)
    x = torch.rand(2, 6) + 50
    by_name = dict(
        zip([info.name for info in result.outputs], run_file("model.onnx", x), strict=True)
    )
    torch.testing.assert_close(torch.tensor(by_name["a"]), x / 255)


def test_paths_with_other_keys_are_refused():
    model = Lambda(lambda x: {"high": x / 255} if x.max() > 50 else {"low": x * 2})
    with pytest.raises(onnxport.VerificationError, match="under different keys"):
        export(model, ROWS, exporter="torchscript")


def test_a_maximum_that_is_tested_for_nan_passes_it_on():
    model = Lambda(lambda x: x.tanh() if torch.isfinite(x.max()) else torch.zeros_like(x))
    export(model, ROWS)
    for position in range(6):
        x = torch.randn(1, 6)
        x[0, position] = torch.nan
        assert_matches("model.onnx", model, x)


def test_equal_compares_shapes_too():
    model = Lambda(lambda a, b: a * 2 if torch.equal(a, b) else a + b.mean())
    export(model, [Input((Axis("n", 4), 6)), Input((Axis("m", 4), 6))])
    row = torch.randn(1, 6)
    for other in (row, row.repeat(3, 1), torch.randn(2, 6)):
        assert_matches("model.onnx", model, row, other)


def test_a_number_stays_in_the_graph_through_powers_and_rounding():
    def forward(x):
        peak = x.max().item()
        return x / peak**0.5 + math.ceil(peak) if round(peak) > 500 else x

    export(Lambda(forward), ROWS, exporter="torchscript")
    for peak in (3, 500.5, 500.6, 7000.2):
        assert_matches("model.onnx", Lambda(forward), torch.tensor([[peak, 1, 2, 0, 0, 0.0]]))


def test_a_weight_that_only_a_rare_path_reads_must_be_loaded():
    model = Experts()
    torch.save({k: v for k, v in model.state_dict().items() if "high" not in k}, "part.pt")
    with pytest.raises(onnxport.InputError, match=r"high\.weight"):
        export(model, ROWS, weights="part.pt", exporter="torchscript")


def test_verify_says_why_it_cannot_check_a_joined_file():
    model = Lambda(lambda x: x / 255 if x.max() > 50 else x.tanh())
    export(model, ROWS)
    with pytest.raises(onnxport.VerificationError, match="cannot be forced down each path"):
        verify("model.onnx", model, ROWS)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("one_side", "shared_end", "values"),
    [
        (torch.sigmoid, lambda y: (y + 1e-12).log(), [-20.0, 30, 1, -15]),
        (torch.neg, torch.nn.functional.elu, [3e-9, 2e-9, 1e-9, 4e-9]),
    ],
)
def test_an_exact_form_reaches_across_the_end_of_a_branch(one_side, shared_end, values, optimize):
    model = Lambda(lambda x: shared_end(one_side(x) if x[0, 1] > 0 else x.softmax(-1)))
    export(model, Input((Axis("batch", max=8), 4)), optimize=optimize)
    assert_matches("model.onnx", model, torch.tensor([values]))


@pytest.mark.parametrize(
    "rare",
    [
        lambda y: y + torch.sin(torch.arange(y.shape[2]).float() * 0.37)[:, None],
        lambda y: torch.nn.functional.interpolate(y, scale_factor=(0.7, 1.5)),
    ],
)
def test_fp16_leaves_the_positions_inside_a_branch_in_float32(rare):
    conv = torch.nn.Conv2d(1, 4, 1)
    model = Lambda(lambda x: rare(conv(x)) if x[0, 0, 0, 0] > 5 else conv(x * 2), conv=conv)
    export(model, Input((1, 1, Axis("h", 8, min=4, max=3000), 4)), precision="fp16")
    images = torch.randn(1, 1, 3000, 4)
    images[0, 0, 0, 0] = 6
    assert_matches("model.onnx", model, images, tolerance=3e-3)
