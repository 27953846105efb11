"""Python loops and branches become Loop and If. Files are judged by ONNX Runtime alone."""

import ast
import inspect
import itertools
import textwrap
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan

import onnxport
from helpers import Lambda, assert_matches, export, record, run_file, verify
from onnxport import Axis, Input
from onnxport._torch.control_flow import ControlFlow
from onnxport.building.model.program import Program
from onnxport.exporting.lifting.lifts import Lifts
from onnxport.exporting.lifting.run import Choices
from onnxport.exporting.lifting.syntax import lift_syntax
from onnxport.graph import store
from onnxport.pipeline import advice
from unseen import loops

CASES = [case for case in vars(loops).values() if hasattr(case, "inputs")]
ROWS = Input([Axis("rows", 5), 4])


@pytest.fixture
def without_advice():
    with patch.object(advice, "_MAX_TRIALS", 0):
        yield


def operators():
    return [node.op_type for node in store.nodes(onnx.load("model.onnx"))]


def ways():
    paths = record("model.onnx")["verification"]["paths"]
    return {path["decisions"][0].split(" ", 1)[1]: path for path in paths}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_is_right_at_other_counts_and_on_other_sides(case):
    torch.manual_seed(0)
    model = case().eval()
    export(model, case.inputs, exporter="torchscript")
    for feed in case.trials():
        assert_matches("model.onnx", model, *(feed if isinstance(feed, tuple) else (feed,)))


def test_the_file_does_not_grow_with_the_count():
    counts = []
    for size in (4, 64):
        export(loops.SelectiveScan(), Input([2, Axis("time", size, max=64), 4]))
        counts.append((operators(), len(onnx.load("model.onnx").graph.initializer)))
    assert counts[0] == counts[1]
    assert operators().count("Loop") == 1 and "SequenceInsert" not in operators()


def test_branches_add_up_and_weights_are_stored_once():
    export(loops.MoeSkipIdle(), loops.MoeSkipIdle.inputs)
    graphs = store.graphs(onnx.load("model.onnx").graph)
    assert operators().count("If") == 8
    assert sum(list(t.dims) == [8, 8] for graph in graphs for t in graph.initializer) == 9


def test_a_loop_is_checked_at_each_count_and_way_out():
    export(loops.LoopsOverFoundRows(), loops.LoopsOverFoundRows.inputs)
    assert list(ways()) == ["runs no turn", "runs one turn", "runs two turns", "runs many turns"]
    export(loops.GreedyDecode(), loops.GreedyDecode.inputs)
    assert ways()["is true"]["forced_on"] and ways()["is false"]["forced_on"]


def test_a_fault_on_a_side_that_no_probe_takes_is_found(without_advice):
    def summed(x):
        total = x.new_zeros(4)
        for row in x:
            if row.tanh().sum() > 5:
                row = row * (3 if torch.onnx.is_in_onnx_export() else 2)
            total = total + row
        return total

    with pytest.raises(onnxport.VerificationError, match=r"Forced to where .* is true"):
        export(Lambda(summed), ROWS, exporter="torchscript")


def test_verify_forces_a_finished_file():
    model = loops.ExitsEarly().eval()
    export(model, model.inputs)
    assert verify("model.onnx", model, model.inputs).verification.paths
    file = onnx.load("model.onnx")
    [negation] = [node for node in store.nodes(file) if node.op_type == "Neg"]
    negation.op_type = "Abs"
    onnx.save(file, "wrong.onnx")
    with pytest.raises(onnxport.VerificationError, match="is wrong"):
        verify("wrong.onnx", model, model.inputs)


def sorts(x):
    peaks = []
    for row in x:
        peaks.append(row.max())
    return torch.stack(sorted(peaks))


def uses_numpy(x):
    total = x.new_zeros(4)
    for t in range(x.shape[0]):
        total = total + x[t] * float(np.sin(t))
    return total


def deepens(x):
    total = x.new_zeros(4)
    for row in x[:3]:
        total = total[None] + row
    return total.reshape(4)


@pytest.mark.parametrize(
    ("function", "line", "reason"),
    [
        (sorts, "sorted", "goes to sorted"),
        (uses_numpy, "for t in", "a value goes to Python"),
        (deepens, "for row in", "total is a float32 tensor with 2 axes"),
    ],
)
def test_a_loop_that_cannot_be_lifted_is_refused_as_a_loop(function, line, reason, without_advice):
    with pytest.raises(onnxport.VerificationError) as caught:
        export(Lambda(function), ROWS, exporter="torchscript")
    text = str(caught.value)
    assert "cannot become a Loop" in text and line in text and reason in text
    assert "torch.where" not in text


def test_a_forbidden_loop_is_named_by_its_line(without_advice):
    with pytest.raises(onnxport.OnnxportError, match=r"for t in range\(x\.shape\[1\]\)"):
        export(loops.SelectiveScan(), loops.SelectiveScan.inputs, forbid_op="Loop")


def test_a_loop_and_a_branch_that_leaves_none_go_together():
    def centred(x):
        offset = x.mean(0) if x.max() > 30 else None
        rows = [row.cumsum(0) for row in x]
        return torch.stack(rows) if offset is None else torch.stack(rows) - offset

    export(Lambda(centred), ROWS, exporter="torchscript")
    for scale in (1, 100):
        assert_matches("model.onnx", Lambda(centred), torch.randn(7, 4) * scale)


def test_the_model_keeps_its_own_code():
    code = loops.PythonNms.forward.__code__
    export(loops.PythonNms(), loops.PythonNms.inputs)
    assert loops.PythonNms.forward.__code__ is code
    assert run_file("model.onnx", torch.ones(12, 3))[0].shape == (1, 3)


def jumps(a, b, c):
    log = []
    for i in range(4):
        if i == a:
            continue
        while len(log) < 2 * i:
            log.append(i)
            if len(log) == b:
                break
        else:
            log.append("else")
        try:
            if i == c:
                return log, "early"
            log.append(6 // (i - b))
        except ZeroDivisionError:
            break
        finally:
            log.append("finally")
    else:
        return [item for item in log if item != a], None
    return log, 0 < a < c or b not in (1, 2)


def test_rewritten_code_does_what_the_original_does():
    arguments = list(itertools.product(range(5), repeat=3))
    wanted, lifts = [jumps(*own) for own in arguments], Lifts(Choices())
    assert lifts.code.add_at([(__file__, jumps.__code__.co_firstlineno)])
    with lifts.applied_to(Program(nn.Identity(), None)).around():
        assert "_onnxport_result" in jumps.__code__.co_cellvars
        assert [jumps(*own) for own in arguments] == wanted


@pytest.mark.parametrize("module", [ast, inspect, textwrap, torch.nn.functional])
def test_ordinary_files_still_compile(module):
    tree = lift_syntax(ast.parse(inspect.getsource(module)), "file.py")
    assert compile(ast.fix_missing_locations(tree), "file.py", "exec").co_consts


def rare(row):
    return (row.sum() - 77).abs() < 0.5


def names_its_state(x):
    state, best = torch.zeros(4), torch.zeros(4)
    for row in x:
        state += row
        if rare(row):
            best = state
    return best + state


def clears_a_listed_state(x):
    state, states = torch.zeros(4), [x[0] * 2]
    for row in x:
        if rare(row):
            state.zero_()
            break
        state = state * 0.5 + row
        states.append(state)
    return torch.stack(states)


def asks_is_true(x):
    total, hit = sum(row for row in x), bool(rare(x[0]))
    return -total if hit is True else total


def catches_a_lookup(x):
    total, gains = torch.zeros(4), [1.0, 2.0]
    for row in x:
        try:
            gain = gains[(rare(row) * 2 + (row[0] > 0)).item()]
        except IndexError:
            gain = 0.0
        total = total + row * gain
    return total


def extends_its_work(x):
    work = [sum(row for row in x)]
    for item in work:
        if rare(item):
            work.append(item / 2)
    return torch.stack(work).sum(0)


class Mistranslated(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def symbolic(graph, x):
        return graph.op("Identity", x)


def has_a_wrong_test(x):
    total = sum(row for row in x)
    return -total if rare(Mistranslated.apply(x[0])) else total


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (names_its_state, "another name"),
        (clears_a_listed_state, "another name"),
        (asks_is_true, "`is` compares"),
        (catches_a_lookup, "goes to Python"),
        (extends_its_work, "adds to the list"),
        (has_a_wrong_test, "Past a threshold"),
    ],
)
def test_what_only_rare_values_would_show_is_refused(function, reason, without_advice):
    with pytest.raises(onnxport.VerificationError, match=reason):
        export(Lambda(function), Input([Axis("rows", 4, max=16), 4]), exporter="torchscript")


def test_a_loop_that_no_probe_enters_is_forced_and_searched():
    def halved(x):
        while rare(x[0]):
            x = x * 0.5 + (1 if x.shape[0] > 100 else 0)
        return x * 2

    export(Lambda(halved), Input([Axis("rows", 4, max=400), 4]), exporter="torchscript")
    assert ways()["runs two turns"]["forced_on"]
    for rows in (3, 200):
        assert_matches("model.onnx", Lambda(halved), torch.full((rows, 4), 77 / 4))


def test_a_probe_on_which_the_model_never_ends_is_left_out():
    def normalized(x):
        while x.abs().max() < 10:
            x = x * 2
        return x

    export(Lambda(normalized), Input([2, 4]))
    assert_matches("model.onnx", Lambda(normalized), torch.randn(2, 4) * 1e-6)


@pytest.mark.parametrize("settings", [{}, {"dim": -2}, {"dim": 2, "reverse": True}])
def test_scan_in_python_is_torch_s_own(settings):
    def step(total, row):
        return total + row, {"sum": (total + row).sum(0), "row": row * 2}

    arguments = step, torch.zeros(3, 3), torch.randn(3, 3, 3)
    with torch.no_grad():
        ours, own = ControlFlow().scan(*arguments, **settings), scan(*arguments, **settings)
    torch.testing.assert_close(ours, own)
