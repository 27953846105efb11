"""Holds one file to the evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto

from onnxport._support import context
from onnxport.comparing.compare import Verdict
from onnxport.comparing.measures import Pair, agreement
from onnxport.errors import VerificationError
from onnxport.graph import interface
from onnxport.probing.baseline import Evidence
from onnxport.probing.probes import Probe
from onnxport.result import ProbeInfo, TensorInfo, Verification
from onnxport.runtimes.onnx_runtime import Runtime, Session, explanation, require_valid
from onnxport.spec import Array


@dataclass
class Check:
    evidence: Evidence
    path: Path
    model: ModelProto
    """What the file holds, with or without its weights."""
    fed: Sequence[int] | None = None
    """Which of the model's inputs the file takes, if not all."""
    verdicts: dict[Probe, Verdict] = field(default_factory=dict)
    _on_samples: list[Pair] = field(default_factory=list)
    _session: Session | None = None

    @property
    def runtime(self) -> Runtime:
        return Runtime.of(self.evidence.subject.options)

    def run(self) -> Probe | None:
        """The first probe on which the file is wrong, if any."""
        require_valid(self.path)
        probes, answers = self.evidence.reference.probes, []
        for number, probe in enumerate(probes, 1):
            is_slow = probe.feed[0].size > 50_000 and (not probe.sample or number % 32 == 0)
            if number == 1 or is_slow:
                context.progress(f"Verifying: {probe.label} ({number} of {len(probes)})")
            answers.append(self._answer(probe))
            if isinstance(answers[-1], Verdict):
                break
        self._session = None  # a case of doubt needs its memory, to run the model in float64
        for probe, answer in zip(probes, answers, strict=False):
            self.verdicts[probe] = self._judge(probe, answer)
            if not self.verdicts[probe].passed:
                return probe
        return None

    def passes(self, probe: Probe) -> bool:
        if probe not in self.verdicts:
            self.verdicts[probe] = self._judge(probe, self._answer(probe))
        return self.verdicts[probe].passed

    def feed(self, probe: Probe) -> list[Array]:
        return list(probe.feed) if self.fed is None else [probe.feed[index] for index in self.fed]

    def _answer(self, probe: Probe) -> list[Array] | Verdict:
        if self._session is None:
            self._require_same_counts()
            self._session = Session(self.path, self.runtime)
        try:
            return self._session.run(self.feed(probe))
        except Exception as error:
            return Verdict(False, None, problem=f"it fails: {explanation(error)}")

    def _judge(self, probe: Probe, actual: list[Array] | Verdict) -> Verdict:
        if isinstance(actual, Verdict):
            return actual
        evidence = self.evidence
        assert evidence.comparison is not None
        reruns = evidence.reference.reruns(probe)
        verdict = evidence.comparison.judge(probe.expected, actual, reruns, probe.extreme)
        if evidence.subject.measure and probe.sample and probe.expected[0].shape == actual[0].shape:
            self._on_samples.append(Pair(probe.expected[0], actual[0]))
        for info, array in zip(interface.read(self.model.graph.output), actual, strict=True):
            if verdict.passed and not _fits(info, array, probe):
                problem = f"{info.name} is declared as {info.shape} but is {list(array.shape)}"
                return Verdict(False, None, problem=problem)
        return verdict

    def _require_same_counts(self) -> None:
        has = (len(interface.inputs_of(self.model)), len(self.model.graph.output))
        wanted = (
            len(self.evidence.feed if self.fed is None else self.fed),
            len(self.evidence.outputs),
        )
        if has != wanted:
            raise VerificationError(
                f"The file has {has[0]} inputs and {has[1]} outputs, "
                f"and the model has {wanted[0]} and {wanted[1]}."
            )

    def summary(self) -> Verification:
        evidence, comparison = self.evidence, self.evidence.comparison
        assert comparison is not None
        usual = [verdict for probe, verdict in self.verdicts.items() if not probe.extreme]
        finite = [verdict for verdict in usual if verdict.error is not None]
        measure = evidence.subject.measure
        score = agreement(measure, self._on_samples) if measure else None
        return Verification(
            str(self.runtime),
            comparison.tolerance,
            [ProbeInfo(p.label, p.sizes, v.error, v.passed) for p, v in self.verdicts.items()],
            max((verdict.error or 0.0 for verdict in finite), default=0.0),
            max((verdict.absolute_error for verdict in finite), default=0.0),
            sum(verdict.ties for verdict in usual),
            {} if score is None else {str(measure): score},
            [n for n, s in zip(comparison.names, comparison.scales, strict=True) if s.constant],
            evidence.unused_inputs,
            list(dict.fromkeys(escape.location.short for escape in evidence.findings.accepted)),
        )


def _fits(declared: TensorInfo, array: Array, probe: Probe) -> bool:
    if len(declared.shape) != array.ndim:
        return True  # a rank that changes with the sizes cannot be declared
    return all(
        size == (probe.sizes.get(dim, size) if isinstance(dim, str) else dim)
        for dim, size in zip(declared.shape, array.shape, strict=True)
    )
