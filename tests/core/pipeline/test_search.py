"""The order of the search's attempts, on scripted outcomes, and then on real models."""

import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch

import onnxport
from helpers import Lambda, Net, assert_matches, export, notices, operators, record, verify
from onnxport import Axis, ExportError, Input, Options, VerificationError
from onnxport._support import context
from onnxport.branching.paths import CannotBranch
from onnxport.building.model.location import Location
from onnxport.errors import Suggestion
from onnxport.exporting import strategies
from onnxport.exporting.dynamo import DynamoExporter
from onnxport.exporting.protocol import UnsupportedOperator
from onnxport.exporting.strategies import Constraints
from onnxport.graph.rules import Rule, each_node
from onnxport.pipeline import attempts, runs
from onnxport.pipeline.attempts import Attempt
from onnxport.pipeline.check import CheckResult, Level
from onnxport.pipeline.search import History, search
from onnxport.probing import budget
from onnxport.probing.assumptions.analysis import Assumptions
from onnxport.probing.assumptions.recording import Escape, Recording
from onnxport.probing.assumptions.sizes import UncheckedGuard
from onnxport.verifying.mismatch import Stage

VECTORS = Input((Axis("batch"), 4))
BRANCH = Escape(1, Location("net.py", 1), "__bool__", True)


def history_of(attempt, retries=99, leaks=(), trial=None, newest_opset=None, **options):
    recording = Recording(escapes={leak.key: leak for leak in leaks})
    checker = SimpleNamespace(
        baseline=SimpleNamespace(analysis=Assumptions(recording, leaks=leaks))
    )
    history = History(checker, Constraints.from_options(Options(**options), newest_opset), trial)
    search(history, attempt, iter(range(retries)))
    return history


def order(attempt, **settings):
    return [str(tried.strategy.export) for tried in history_of(attempt, **settings).attempts]


def no_file(strategy, error=None, **facts):
    return Attempt(strategy, export_error=error or ExportError("No."), **facts)


def failing_at(level, strategy, **facts):
    return Attempt(strategy, CheckResult(None, level, VerificationError("No.")), **facts)


def test_the_cheapest_strategy_comes_first_and_dropping_the_rewrites_last():
    assert order(lambda strategy: no_file(strategy, rewrites=["a call"])) == [
        "torchscript at opset 17",
        "dynamo at opset 18",
        "dynamo (strict) at opset 18",
        "torchscript at opset 17, without rewrites",
    ]


def test_the_first_good_file_ends_the_search():
    def attempt(strategy):
        is_dynamo = strategy.export.exporter.name == "dynamo"
        return Attempt(strategy, CheckResult(None)) if is_dynamo else no_file(strategy)

    history = history_of(attempt)
    assert len(history.attempts) == 2
    assert history.good is history.last


def test_a_model_that_branches_on_a_value_is_never_traced_whole():
    assert order(no_file, leaks=(BRANCH,)) == [
        "torchscript at opset 17, path by path",
        "dynamo at opset 18, path by path",
        "dynamo at opset 18",
        "dynamo (strict) at opset 18",
    ]


def test_branches_that_cannot_be_joined_are_not_tried_with_another_exporter():
    tried = order(lambda strategy: no_file(strategy, CannotBranch("no")), leaks=(BRANCH,))
    assert sum("path by path" in name for name in tried) == 1


def test_another_opset_than_the_required_one_is_tried_last_and_is_never_good():
    def needs_14(strategy):
        return no_file(strategy, UnsupportedOperator("tril", 14))

    assert [name[-2:] for name in order(needs_14, opset=11)] == ["11", "11", "11", "14", "18", "18"]
    history = history_of(
        lambda s: Attempt(s, CheckResult(None)) if s.export.opset == 14 else needs_14(s), opset=11
    )
    assert history.last.passed and history.good is None


def test_no_opset_is_tried_that_a_target_cannot_load():
    assert {name[-2:] for name in order(no_file, newest_opset=17)} == {"17"}


@pytest.mark.parametrize("stage", [Stage.PATCH, Stage.POST_PROCESSING])
def test_a_fault_of_a_plugin_ends_the_search(stage):
    assert len(order(lambda strategy: failing_at(Level.PROBES, strategy, at_fault=stage))) == 1


def test_wrong_answers_end_the_search():
    assert len(order(lambda strategy: failing_at(Level.ANSWERS, strategy))) == 1


def test_a_right_graph_that_fails_on_a_target_is_tried_once_with_each_exporter():
    tried = order(lambda strategy: failing_at(Level.TARGETS, strategy))
    assert tried == ["torchscript at opset 17", "dynamo at opset 18"]


def test_faulty_passes_and_then_size_repairs_are_tried_without_a_new_export():
    graph = SimpleNamespace(repairs=["likely", "other"])

    def attempt(strategy):
        assert strategy.graph or not exported
        exported.append(strategy)
        strategy = dataclasses.replace(strategy, graph=graph, repair=strategy.repair or "likely")
        faulty = None if strategy.faulty_passes else "onnxsim"
        return failing_at(Level.PROBES, strategy, faulty_pass=faulty)

    exported = []
    history = history_of(attempt, retries=2)
    assert [(a.strategy.repair, a.strategy.faulty_passes) for a in history.attempts] == [
        ("likely", ()),
        ("likely", ("onnxsim",)),
        ("other", ("onnxsim",)),
    ]
    assert history.exports == [history.attempts[1]]


def test_the_budget_ends_the_search():
    history = history_of(no_file, retries=1)
    assert (len(history.attempts), history.is_cut_short) == (2, True)
    assert not history_of(no_file, retries=2).is_cut_short


def test_a_trial_starts_with_the_strategy_that_is_expected_to_work():
    trial = Suggestion("Pass", {}, capture="dynamo (strict)")
    tried = order(lambda strategy: failing_at(Level.PROBES, strategy), trial=trial)
    assert tried == ["dynamo (strict) at opset 18"]


def test_the_error_says_that_the_budget_ran_out(monkeypatch):
    monkeypatch.setattr(runs, "MAX_RETRIES", 0)
    with pytest.raises(ExportError, match="too many attempts"):
        export(Lambda(torch.ops.prims.erf), VECTORS)


@pytest.mark.parametrize("error", [VerificationError("Too large."), KeyError("an odd graph")])
def test_any_failure_of_an_attempt_leaves_the_others_and_takes_its_notes_along(monkeypatch, error):
    analyse_sizes, calls = attempts.analyse_sizes, itertools.count()

    def failing_once(*args):
        if next(calls) == 0:
            context.caveat("About the first graph.")
            raise error
        context.caveat("About the second graph.")
        return analyse_sizes(*args)

    monkeypatch.setattr(attempts, "analyse_sizes", failing_once)
    result = export(Lambda(torch.tanh), VECTORS)
    assert result.exporter == "dynamo"
    assert [text for text in notices(result) if "graph" in text] == ["About the second graph."]
    assert record("model.onnx")["verification"]["caveats"] == ["About the second graph."]


def test_only_the_rule_whose_result_does_not_load_is_left_out_and_the_record_says_so(monkeypatch):
    def in_integers(builder, node):
        return builder.input(0).to("int64").op("Erf").to("float32")

    rule = Rule("broken it", {"Tanh"}, each_node(in_integers))
    monkeypatch.setattr(attempts, "EXACT_RULES", (*attempts.EXACT_RULES, rule))
    model = Lambda(lambda x: (x.sigmoid() + 1e-12).log() + x.tanh())
    assert export(model, VECTORS).exporter == "torchscript"
    assert {"Tanh", "Sigmoid"} & set(operators("model.onnx")) == {"Tanh"}
    assert any(rule.description in text for text in record("model.onnx")["verification"]["caveats"])
    assert_matches("model.onnx", model, torch.tensor([[-20.0, 30, 1, -15]]))


def test_a_rule_that_writes_a_forbidden_operator_is_left_out():
    result = export(Lambda(torch.nn.functional.elu), VECTORS, forbid_op="Tanh")
    assert operators("model.onnx") == ["Elu"]
    assert len(result.verification.caveats) == 1


def test_verify_says_where_an_export_would_have_used_an_exact_form(monkeypatch):
    model = Lambda(lambda x: (x.sigmoid() + 1e-12).log())
    export(model, VECTORS)
    assert verify("model.onnx", model, VECTORS).verification.caveats == []
    monkeypatch.setattr(attempts, "EXACT_RULES", ())
    export(model, Input((2, 4), range=(-1, 1)))
    (caveat,) = verify("model.onnx", model, Input((2, 4), range=(-1, 1))).verification.caveats
    assert "sigmoid" in caveat


def test_a_turn_that_is_too_large_to_try_is_refused_before_any_export(monkeypatch):
    monkeypatch.setattr(strategies, "EXPORTERS", strategies.EXPORTERS[1:])
    monkeypatch.setattr(budget, "BUDGET", 1e6)
    model, steps = Lambda(lambda x: x * 2 if (x.shape[0] >> 4) > 625 else x * 3), []
    with pytest.raises(UncheckedGuard, match=r"--dynamic batch,1\.\.\d+"):
        export(model, VECTORS, progress=steps.append)
    assert steps and not any(step.startswith("Exporting") for step in steps)


def test_a_new_exporter_is_one_line_in_the_table(monkeypatch):
    class AtOpset21(DynamoExporter):
        def strategies(self, opset, is_required):
            return super().strategies(21, is_required)

    monkeypatch.setattr(strategies, "EXPORTERS", (AtOpset21("newest"), *strategies.EXPORTERS))
    model = Net()
    result = export(model)
    assert (result.exporter, result.opset) == ("newest", 21)
    assert_matches("model.onnx", model, torch.randn(3, 3, 16, 16))


def test_advice_is_not_given_if_the_run_would_then_fail_at_its_gate():
    model, inputs = (
        Lambda(lambda x: linear(x).tril(), linear=(linear := torch.nn.Linear(4, 4))),
        VECTORS,
    )
    options = {"opset": 13, "exporter": "torchscript", "precision": "fp16"}
    with pytest.raises(ExportError) as caught:
        export(model, inputs, **options)
    assert "--opset 14" in caught.value.fix
    with pytest.raises(onnxport.ExportError) as caught:
        export(model, inputs, **options, min_agreement=1.0, trials=1)
    assert "--opset" not in caught.value.fix
