"""State becomes inputs and outputs. Files are judged in ONNX Runtime alone, from call to call."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession
from torch import nn, randn

import onnxport
from helpers import assert_streams_alike, export, operators, record, verify
from onnxport import Axis, Input
from onnxport._torch.lookup import optional
from onnxport.report.text import rows_of
from onnxport.tools.inspection import inspect
from unseen import stateful
from unseen.stateful import CausalConvolution, DelayLine, LstmFromNone, Stateful

CASES = [case for case in vars(stateful).values() if hasattr(case, "inputs")]


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case is not Stateful and not hasattr(case, "refusal")],
    ids=lambda case: case.__name__,
)
def test_is_right_from_call_to_call(case):
    model = case().eval()
    result = export(model, case.inputs)
    assert result.verified
    assert re.fullmatch(getattr(case, "caveat", ""), " ".join(result.verification.caveats))
    assert ("If" in operators("model.onnx")) == case.has_branches
    # This also shows that the export has left the model as it was.
    assert_streams_alike("model.onnx", model, case.trials())


@pytest.mark.parametrize("case", [case for case in CASES if hasattr(case, "refusal")])
def test_what_cannot_be_lifted_is_refused_with_its_name_and_the_cure(case):
    with pytest.raises(onnxport.VerificationError, match=case.refusal):
        export(case(), case.inputs)


def test_the_state_is_required_and_named_and_holds_only_what_is_read():
    result = export(LstmFromNone(), LstmFromNone.inputs)
    pairs = [(pair["input"], pair["output"]) for pair in record("model.onnx")["state"]]
    assert pairs == [("state.memory.0", "next.memory.0"), ("state.memory.1", "next.memory.1")]
    rows = dict(rows_of(result))
    assert "next.memory.0 as state.memory.0" in rows["state"] and "size of batch" in rows["state"]
    assert "up to 1024" in rows["calls"]
    with pytest.raises(ValueError, match=r"state\.memory"):
        InferenceSession("model.onnx").run(None, {result.inputs[0].name: randn(1, 2, 8).numpy()})


def test_statistics_that_update_in_eval_are_named():
    result = export(stateful.NormalizesAsItGoes(), Stateful.inputs)
    assert any("running_mean, running_var" in notice for notice in result.notices)


def test_a_norm_that_stays_in_training_mode_is_named():
    model = nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True))
    model[0].train = lambda mode: None
    with pytest.raises(onnxport.VerificationError) as caught:
        export(model, Input([1, 2, 8]), exporter="torchscript")
    assert any("eval mode" in n and "0.running_mean" in n for n in caught.value.result.notices)


@pytest.mark.parametrize("case", [LstmFromNone, DelayLine, stateful.CountsPositions])
def test_dynamo_takes_the_state_too(case):
    model = case().eval()
    export(model, case.inputs, exporter="dynamo")
    assert_streams_alike("model.onnx", model, case.trials())


def test_the_state_of_a_patched_copy_is_found():
    Path("wrapping.py").write_text(
        "import onnxport, torch\n\n@onnxport.hookimpl\n"
        "def patch_for_export(model):\n    return torch.nn.Sequential(model)\n"
    )
    model = CausalConvolution().eval()
    export(model, model.inputs, with_plugins=["wrapping.py"])
    assert_streams_alike("model.onnx", model, CausalConvolution.trials())


class Integrates(Stateful):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1, 8)

    def forward(self, x):
        self.total = self.total + self.net(x)
        return self.total.sin()


def test_verify_passes_the_file_and_refuses_a_wrong_start():
    model = DelayLine()
    export(model, model.inputs)
    assert verify("model.onnx", model, model.inputs).verification.sequences
    proto, changed = onnx.load("model.onnx"), record("model.onnx")
    changed["state"][0]["data"] = ""
    proto.metadata_props[-1].value = json.dumps(changed)
    onnx.save(proto, "wrong.onnx")
    with pytest.raises(onnxport.VerificationError, match="wrong on call 2 of a sequence"):
        verify("wrong.onnx", model, model.inputs)


def test_verify_refuses_an_error_that_only_adds_up():
    model = Integrates()
    export(model, model.inputs)
    proto = onnx.load("model.onnx")
    for node in proto.graph.node:
        node.input[:] = [name.replace("next.total", "exact") for name in node.input]
        node.output[:] = [name.replace("next.total", "exact") for name in node.output]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1 + 3e-6), "leak"))
    proto.graph.node.append(onnx.helper.make_node("Mul", ["exact", "leak"], ["next.total"]))
    onnx.save(proto, "drifts.onnx")
    with pytest.raises(onnxport.VerificationError, match=r"wrong on call \d+ of a") as caught:
        verify("drifts.onnx", model, model.inputs)
    assert all(probe.passed for probe in caught.value.result.verification.probes)


def test_verify_takes_phases_for_branches():
    model = stateful.LastFrames()
    export(model, model.inputs)
    with pytest.raises(onnxport.VerificationError, match=r"--accept state$"):
        verify("model.onnx", model, model.inputs)
    assert verify("model.onnx", model, model.inputs, accept="state").verification.sequences


def test_verify_refuses_a_trace_that_has_no_state():
    model = DelayLine()
    notices = export(model, model.inputs, verify=False).notices
    assert any("newer" in notice and "frozen" in notice for notice in notices)
    with pytest.raises(onnxport.VerificationError, match=r"keeps state.*newer"):
        verify("model.onnx", model, model.inputs)


class Recurrent(Stateful):
    inputs, hidden = Input([Axis("batch", 2), 32]), None

    def __init__(self):
        super().__init__()
        self.into, self.back = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        hidden = x.new_zeros(len(x), 32) if self.hidden is None else self.hidden
        self.hidden = (self.into(x) + self.back(hidden)).tanh()
        return self.hidden * 2


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "int8", "quantization": "static"}]
)
def test_an_approximation_of_a_stable_model_passes_on_samples(options):
    np.save("samples.npy", np.random.default_rng(0).standard_normal((120, 32), np.float32))
    model = Recurrent().eval()
    result = export(model, model.inputs, samples="samples.npy", measure="r2", **options)
    assert "the samples" in [sequence.label for sequence in result.verification.sequences]
    assert_streams_alike("model.onnx", model, (randn(3, 32) for _ in range(50)), tolerance=0.1)


class AddsUpSlowly(Stateful):
    """In fp16 each call is right, and the sum soon grows in steps that are too large."""

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1, 8)

    def forward(self, x):
        self.total = self.total + 0.2 + self.net(x) / 100
        return self.total * 2


def test_the_gate_refuses_an_approximation_that_drifts():
    with pytest.raises(onnxport.OnnxportError, match="calls on its own state"):
        export(AddsUpSlowly(), Stateful.inputs, precision="fp16", trials=1)


def test_inspect_prints_a_loop_that_runs():
    model = DelayLine()
    export(model, model.inputs)
    exec(inspect(Path("model.onnx")).code, scope := {})
    wanted = [model(torch.ones(1, 8)) for _ in range(3)][-1]
    np.testing.assert_allclose(scope["outputs"]["output"], wanted.detach(), atol=1e-5)


class Scripted(nn.Module):
    """It has the habits of silero-vad's model, and a loop."""

    def __init__(self):
        super().__init__()
        self.cell, self.hidden, self.last_batch = nn.GRUCell(10, 4), torch.zeros(0), 0
        self.register_buffer("tail", torch.zeros(2))

    def forward(self, x, rate: int = 16000):
        if rate != 16000:
            raise ValueError(f"The rate {rate} is not supported.")
        if self.last_batch != 0 and self.last_batch != x.size(0):
            self.hidden = torch.zeros(0)
        if len(self.hidden) == 0:
            self.hidden = torch.zeros(x.size(0), 4, dtype=x.dtype)
        x = torch.cat([self.tail.expand(x.size(0), 2), x], dim=1)
        for step in range(2):
            self.hidden = self.cell(x * (step + 1), self.hidden)
        self.tail.copy_(x[0, -2:])
        self.last_batch = x.size(0)
        return self.hidden.sum(1, keepdim=True)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
def test_a_scripted_model_is_lifted(wrap):
    if not (script := optional("torch.jit._script:script", "torch.jit:script")):
        pytest.skip("This torch cannot script a module.")
    with warnings.catch_warnings(action="ignore"):
        model = wrap(script(Scripted().eval()))
    assert len(export(model, Input([Axis("batch", 2), 8])).state) == 2
    assert "If" not in operators("model.onnx")
    assert_streams_alike("model.onnx", model, (randn(5, 8) for _ in range(9)))


@pytest.mark.parametrize(("read", "is_state"), [(slice(4), False), (slice(5), True)])
def test_a_buffer_is_state_only_if_an_element_is_read_before_it_is_overwritten(read, is_state):
    class Scratch(Integrates):
        def forward(self, x):
            self.total[:, :4] = x[:, :4]
            y = self.total[:, read].tanh()
            self.total[:, 4:] = x[:, 4:]
            return y

    model = Scratch()
    assert bool(export(model, model.inputs).state) == is_state
    if is_state:
        assert_streams_alike("model.onnx", model, Stateful.trials())


def test_a_table_that_a_value_or_a_turn_indexes_is_no_state():
    class LooksUp(Stateful):
        def forward(self, x):
            y = self.net.weight[x[0].argmax()]
            for turn in range(len(x)):
                y = (y + x[turn]).tanh() * self.net.bias[turn]
            return y

    assert not export(LooksUp(), Input([Axis("time", 3, max=8), 8])).state
