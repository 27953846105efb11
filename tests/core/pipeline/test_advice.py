"""Each piece of advice is followed, and the file is then judged without onnxport's verifier."""

import importlib
import math
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import onnxport
from helpers import Lambda, assert_matches, export, interface, needs_dynamo
from onnxport import Axis, Input, OnnxportError, Options
from onnxport._support import context
from onnxport.branching import paths
from onnxport.cli.display import displayed
from onnxport.errors import Mismatch, Suggestion
from onnxport.pipeline import search
from onnxport.pipeline.advice import add_tested_advice

TRACED = {"exporter": "torchscript", "optimize": False}
"""The slower exporter and the optimizers would only repeat these failures."""


@pytest.fixture
def too_many_paths(monkeypatch):
    """A model with one branch then stands for one with more than can be joined or lifted."""
    monkeypatch.setattr(search, "may_lift", lambda analysis: False)
    monkeypatch.setattr(paths, "MAX_PATHS", 1)


def refusal(model, inputs, **options):
    with pytest.raises(OnnxportError) as caught:
        export(model, inputs, **options)
    assert caught.value.exit_code == 1
    assert not Path("model.onnx").exists()
    return caught.value


def advised(error):
    """The flags of the advice, as keyword arguments."""
    text = re.sub(r".*(--keep-failed|--samples|Leave out).*", "", error.fix)
    options = {}
    for flag, value in re.findall(r"--([a-z-]+)(?: (?!--)(\S+))?", text):
        if flag in ("dynamic", "accept"):
            options.setdefault(flag, []).append(value)
        else:
            options[flag] = value or True
    return options


def sequence(length, **limits):
    return Input((2, Axis("n", length, **limits)))


def wrong_where(is_wrong, change=lambda y: y + 1):
    """A model whose file is wrong at these shapes, since its export leaves a branch out."""

    def function(x):
        y = x.tanh()
        return y if torch.onnx.is_in_onnx_export() or not is_wrong(*x.shape) else change(y)

    return Lambda(function)


def assert_right_at(model, shapes):
    for shape in shapes:
        assert_matches("model.onnx", model, torch.randn(shape))


@pytest.mark.parametrize(
    ("model", "inputs", "expected", "sizes"),
    [
        (wrong_where(lambda _, n: n == 1), sequence(100), "n,2..", range(2, 130)),
        (wrong_where(lambda _, n: n < 4), sequence(64), "n,4..", range(4, 130)),
        (wrong_where(lambda _, n: n > 40 or n < 3), sequence(8), "n,3..40", range(3, 41)),
        (wrong_where(lambda _, n: n % 7), sequence(28), "n,1..,multiple=7", range(7, 400, 7)),
        (wrong_where(lambda _, n: n % 4 == 3), sequence(8), "n,1..,multiple=4", range(4, 99, 4)),
        (
            wrong_where(lambda _, n: n % 8 or n > 64),
            sequence(16),
            "n,1..64,multiple=8",
            range(8, 65, 8),
        ),
        (wrong_where(lambda _, n: n == 33), sequence(16), "n,1..32", range(1, 33)),
        (Lambda(lambda x: -x if x.shape[1] == 77 else x * 2), sequence(8), "n,1..76", range(1, 77)),
    ],
)
@pytest.mark.usefixtures("too_many_paths")
def test_an_explained_range_is_advised_and_right_at_every_size(model, inputs, expected, sizes):
    error = refusal(model, inputs, **TRACED)
    assert advised(error) == {"dynamic": [expected]}
    assert error.result.failure.safe_dynamic == [expected]
    export(model, inputs, **TRACED, **advised(error))
    assert_right_at(model, [(2, size) for size in sizes])


@pytest.mark.parametrize(
    ("is_wrong", "inputs"),
    [
        (lambda _, n: n in (11, 23, 37, 58, 90, 141), sequence(16)),
        (lambda _, n: n * 2654435761 % 1009 < 60, sequence(100)),
        (lambda _, n: n in (71, 150, 199, 200), sequence(100, min=50, max=200)),
        (lambda _, n: n // 8 in (4, 11, 17), sequence(16)),
    ],
)
def test_scattered_sizes_get_no_range(is_wrong, inputs):
    model = wrong_where(is_wrong)
    error = refusal(model, inputs, **TRACED)
    assert "scattered" in error.message
    assert advised(error) == {"static": True}
    assert error.result.failure.safe_dynamic == []
    export(model, inputs, **TRACED, static=True)
    assert_right_at(model, [(2, inputs.shape[1].size)])


def test_static_comes_with_the_flags_to_drop_and_the_axes_to_keep():
    model, inputs = wrong_where(lambda _, h, w: h in (5, 19, 33)), Input((Axis("batch"), 8, 8))
    error = refusal(model, inputs, dynamic=["1=height", "2"], **TRACED)
    assert re.search(r"^Leave out --dynamic 1=height --dynamic 2$", error.fix, re.MULTILINE)
    export(model, inputs, **TRACED, **advised(error))
    assert next(iter(interface("model.onnx").values())) == ["batch", 8, 8]
    assert_right_at(model, [(5, 8, 8)])


@pytest.mark.parametrize("is_wrong", [lambda h, w: h * w > 600, lambda h, w: min(h, w) > 12])
@pytest.mark.usefixtures("too_many_paths")
def test_a_range_on_two_axes_holds_no_wrong_pair(is_wrong):
    model = Lambda(lambda x: x + 1 if is_wrong(x.shape[0], x.shape[1]) else x * 2)
    inputs, free = Input((8, 8)), ["0=h", "1=w"]
    error = refusal(model, inputs, dynamic=free, **TRACED)
    assert advised(error)["dynamic"][:2] == free
    height, width = (axis.max for axis in export(model, inputs, **TRACED, **advised(error)).axes)
    assert min(height, width) > 8
    assert not is_wrong(height, width)
    assert_right_at(model, [(height, width), (1, width), (height, 1)])


def test_a_small_error_that_comes_and_goes_gets_a_tolerance_and_no_multiple():
    def change(y):
        return y * (1 + 4e-5)

    model = wrong_where(lambda _, n: n in (1, 3, 9, 13, 17, 65), change)
    error = refusal(model, sequence(8), **TRACED)
    assert list(advised(error)) == ["tolerance"]
    export(model, sequence(8), **TRACED, **advised(error))
    assert_right_at(model, [(2, 3), (2, 4), (2, 65)])


def test_no_tolerance_is_advised_if_a_later_probe_is_far_off():
    def function(x):
        if torch.onnx.is_in_onnx_export():
            return x.tanh() * 1.001
        return x.tanh() + (x.shape[1] > 20)

    assert "--tolerance" not in refusal(Lambda(function), sequence(8), **TRACED).fix


def test_a_rare_value_is_not_taken_for_a_size():
    def function(x):
        return x * 2 if torch.onnx.is_in_onnx_export() else x.clamp(max=5.5) * 2

    assert advised(refusal(Lambda(function), sequence(4), **TRACED)) == {}


def test_a_line_is_not_offered_for_acceptance_if_its_value_changes():
    error = refusal(Lambda(lambda x: x / math.cosh(x.max().item())), sequence(8), **TRACED)
    assert "leaves the graph" in error.message
    assert "--accept" not in error.fix


@pytest.mark.usefixtures("too_many_paths")
def test_two_cures_are_tried_and_given_together():
    def function(x):
        if x.max() > 1e4:
            x = x / 255
        return x + 1 if x.shape[1] > 16 else x * 2

    error = refusal(Lambda(function), sequence(8), **TRACED)
    assert set(advised(error)) == {"accept", "dynamic"}
    assert error.result.notices == []
    export(Lambda(function), sequence(8), **TRACED, **advised(error))
    assert_right_at(Lambda(function), [(2, 1), (2, 16)])


@pytest.mark.usefixtures("too_many_paths")
def test_a_line_of_a_library_is_shown_behind_the_user_s_and_not_offered(write, monkeypatch):
    source = """
    def normalized(x):
        return x / 255 if x.max() > 1e4 else x
    """
    monkeypatch.syspath_prepend(write("site-packages/some_library.py", source).parent)
    library = importlib.import_module("some_library")
    model = Lambda(lambda x: library.normalized(x) * 2)
    error = refusal(model, sequence(8), **TRACED)
    assert re.search(r"test_advice\.py:\d+.*\n.*normalized.*\n.*some_library\.py:3", error.message)
    assert "--accept" not in error.fix


def test_an_empty_output_is_left_out_only_if_the_rest_verifies():
    model = Lambda(lambda x: (x * 2, x[x > 1e6]))
    export(model, sequence(8), **TRACED, **advised(refusal(model, sequence(8), **TRACED)))
    assert_matches("model.onnx", Lambda(lambda x: x * 2), torch.randn(2, 5))
    Path("model.onnx").unlink()
    constant = Lambda(lambda x: (x * 0, x[x > 1e6]))
    assert "--outputs" not in refusal(constant, sequence(8), **TRACED).fix


def test_an_opset_from_before_a_forbidden_operator_is_advised():
    model, inputs = nn.LayerNorm(8), Input((Axis("batch"), 8))
    options = {**TRACED, "forbid_op": "LayerNormalization"}
    export(model, inputs, **options, **advised(refusal(model, inputs, **options)))
    assert_right_at(model, [(3, 8)])


def test_the_other_exporter_is_advised_only_if_it_works():
    model, inputs = Lambda(needs_dynamo), Input((2, 8))
    error = refusal(model, inputs, **TRACED)
    export(model, inputs, **advised(error))
    assert_right_at(model, [(2, 8)])
    Path("model.onnx").unlink()
    eigenvalues = Lambda(lambda x: torch.linalg.eigvalsh(x @ x.mT))
    assert "--exporter" not in refusal(eigenvalues, inputs, **TRACED).fix


@pytest.mark.parametrize("opset", [17, 20])
def test_autocast_is_not_taken_for_a_custom_operator(opset):
    linear = nn.Linear(8, 8)

    def function(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return linear(x).float()

    error = refusal(Lambda(function, linear=linear), Input((2, 8)), opset=opset, **TRACED)
    assert "autocast" in error.fix
    assert "--custom-ops" not in error.fix


def test_verify_advises_a_range_for_an_axis_that_only_the_file_names(write):
    source = """
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[1] > 16 else x * 2
    """
    write("net.py", source)
    options = {"model": "net.py:Net", "input": "x:2x8", "static": False}
    free = {"x": {0: "batch", 1: "length"}}
    model = Lambda(lambda x: x * 2)
    torch.onnx.export(
        model, torch.ones(2, 8), "a.onnx", dynamo=False, input_names=["x"], dynamic_axes=free
    )
    with pytest.raises(Mismatch) as caught:
        onnxport.verify("a.onnx", "generic", **options)
    result = onnxport.verify("a.onnx", "generic", **options, **advised(caught.value))
    assert {axis.name: axis.max for axis in result.axes} == {"batch": None, "length": 16}


def narrowing(text):
    return Suggestion("Add", {"dynamic": [text]}, is_measured_range=True)


def test_a_range_that_fails_its_trial_is_not_narrowed_again():
    error, tried = Mismatch("Wrong.", suggestions=[narrowing("n,1..99")]), []

    def trial(options, suggestion):
        tried.append(options.dynamic)
        context.notice("From the trial.")
        return Mismatch("Wrong again.", suggestions=[narrowing("n,1..50")])

    with context.recording(context.RunContext()) as run:
        add_tested_advice(error, Options._parse({}), trial)
    assert (tried, error.fix, error.safe_dynamic, run.notices) == ([["n,1..99"]], "", [], [])


def test_a_trial_that_crashes_leaves_the_error_as_it_was():
    error = Mismatch("Wrong.", "Mend it.", suggestions=[narrowing("n,1..99")])
    add_tested_advice(error, Options._parse({}), lambda options, suggestion: 1 / 0)
    assert str(error) == "Wrong.\nMend it."


def test_the_refusal_is_reported_before_its_cure_is_tested():
    error, steps = Mismatch("Wrong.\nDetails.", suggestions=[narrowing("n,1..99")]), []
    with context.recording(context.RunContext(steps.append)):
        add_tested_advice(error, Options._parse({}), lambda options, suggestion: None)
    assert steps == ["Refused: Wrong.", "Testing a possible cure"]


def test_a_failed_attempt_is_reported_before_the_next_starts():
    steps = []
    export(Lambda(lambda x: x.tril()), Input((4, 4)), progress=steps.append, **TRACED)
    assert not [step for step in steps if "failed" in step]
    with pytest.raises(OnnxportError):
        export(Lambda(lambda x: x.tril()), Input((4, 4)), opset=11, progress=steps.append, **TRACED)
    failed = steps.index("torchscript at opset 11 failed: The operator tril cannot be exported.")
    assert steps[failed + 1] == "Exporting with torchscript at opset 14"


@pytest.mark.parametrize("more", ["", "--quiet"])
def test_a_failed_attempt_is_a_line_of_the_log(cli, write, more):
    write("net.py", "import torch\nclass Net(torch.nn.Module):\n forward = lambda s, x: x.tril()")
    line = "run --plugin generic --model net.py:Net --input x:4x4 --opset 11 --no-optimize"
    code, _, err = cli(f"{line} --exporter torchscript {more}")
    assert code == 1
    assert ("11 failed: The operator tril cannot be exported.\n" in err) == (not more)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")
def test_a_failed_attempt_stays_on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    (screen, terminal), stderr = os.openpty(), os.dup(2)
    os.dup2(terminal, 2)
    try:
        with displayed(quiet=False, verbose=False) as show:
            show(context.Setback("[one] failed: why"))
            show("The next step")
    finally:
        os.dup2(stderr, 2)
    shown = os.read(screen, 65536)
    for descriptor in (screen, terminal, stderr):
        os.close(descriptor)
    assert b"\x1b[2K[one] failed: why\r\n" in shown
