"""Runs one file on the probes, and compares its outputs with the model's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from onnxport._support import context
from onnxport._support.arrays import LazyList
from onnxport._support.files.names import native_name
from onnxport._support.this_process import release_free_memory
from onnxport.comparing.compare import Comparison, Reruns, Verdict
from onnxport.comparing.measures import Pair
from onnxport.errors import VerificationError, brief
from onnxport.graph import interface
from onnxport.probing.prober import Probe, Prober
from onnxport.result import PathInfo, SequenceInfo, TensorInfo
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.size_analysis.stage import Coverage
from onnxport.spec import Array

_NOISY_SHARE = 0.2
"""The share of the probes on which a model may be too noisy, as a norm is over only two values."""
_GROSS_ERROR = 0.05
"""A relative error well past the most that rounding noise is allowed."""
_LARGE_FILE_BYTES = 2**27
_SLOW_PROBE_VALUES = 50_000
_SAMPLES_PER_PROGRESS_LINE = 32

Answer = Sequence[Array] | Verdict
"""The file's outputs, or the verdict on a file that failed to run."""


@dataclass(frozen=True)
class CheckedPath:
    info: PathInfo
    probes: Sequence[Probe]
    """Those that take the path without being forced."""


@dataclass
class FileCheck:
    """Keeps the verdict on each probe that the file was tried on."""

    path: Path
    onnx_model: onnx.ModelProto
    """What the file holds, with or without its weights."""
    runtime: Runtime
    prober: Prober
    comparison: Comparison
    input_order: Sequence[int]
    """For each input of the file, the position of the model's input that it takes."""
    coverage: Coverage = field(default_factory=Coverage)
    """What was checked of the file without running it."""
    paths: Sequence[CheckedPath] = ()
    """How each path was checked, if the file was joined from several."""
    sequences: Sequence[SequenceInfo] = ()
    verdicts: dict[Probe, Verdict] = field(default_factory=dict)
    undecided: list[Probe] = field(default_factory=list)
    """The few probes that say nothing about the file, because the model is too noisy on them."""
    _sample_answers: list[tuple[Probe, Sequence[Array]]] = field(default_factory=list)
    _is_loaded: bool = False

    def anew(self, runtime: Runtime, comparison: Comparison | None = None) -> FileCheck:
        """Return a check of the same file on the same probes, with no verdicts yet."""
        comparison = comparison or self.comparison
        return FileCheck(
            self.path, self.onnx_model, runtime, self.prober, comparison, self.input_order
        )

    def first_failure(self) -> Probe | None:
        """Try every probe, and return the first on which the file is wrong."""
        require_valid(self.path)
        probes, answers = list(self.prober), list[Answer]()
        with self.loaded():
            for number, probe in enumerate(probes, 1):
                _report_progress(probe, number, len(probes))
                answers.append(self._answer(probe))
                if isinstance(answers[-1], Verdict):
                    break
        # The runtime is gone by now, because a rerun of the model in float64 needs its memory.
        may_be_noisy = _NOISY_SHARE * sum(probe.is_usual for probe in probes)
        for probe, answer in zip(probes, answers, strict=False):
            verdict = self._judge(probe, answer)
            if verdict.too_noisy and len(self.undecided) + 1 <= may_be_noisy:
                self.undecided.append(probe)
                continue
            self.verdicts[probe] = verdict
            if not verdict.passed:
                return probe
        return None

    @property
    def comparable(self) -> list[Verdict]:
        """The verdicts on usual probes whose outputs could be compared."""
        usual = (verdict for probe, verdict in self.verdicts.items() if probe.is_usual)
        return [verdict for verdict in usual if verdict.error is not None]

    @property
    def largest_absolute_error(self) -> float:
        return max((verdict.absolute_error for verdict in self.comparable), default=0.0)

    @property
    def is_model_too_noisy(self) -> bool:
        failures = (verdict for verdict in self.verdicts.values() if not verdict.passed)
        return next(failures, Verdict(True)).too_noisy

    def passes(self, probe: Probe) -> bool:
        if probe not in self.verdicts:
            with self.loaded():
                self.verdicts[probe] = self._judge(probe, self._answer(probe))
        return self.verdicts[probe].passed

    def seems_right(self, probe: Probe) -> bool:
        """Tell whether the probe passes, and spare the model's reruns on a gross error.

        It may take an ill-conditioned value for a fault, so it serves only to find advice.
        """
        if probe not in self.verdicts:
            with self.loaded():
                answer = self._answer(probe)
            ties_only = Reruns(other_tie_breaks=self.prober.reruns(probe).other_tie_breaks)
            verdict = self._judge(probe, answer, ties_only)
            if not verdict.passed and verdict.error is not None and verdict.error < _GROSS_ERROR:
                verdict = self._judge(probe, answer)
            self.verdicts[probe] = verdict
        return self.verdicts[probe].passed

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Keep the file in the runtime, so that many calls of `passes` load it only once."""
        if self._is_loaded:
            yield
            return
        self._require_same_counts()
        if self.path.stat().st_size > _LARGE_FILE_BYTES:
            release_free_memory()
        with active(self.runtime, self.path):
            self._is_loaded = True
            try:
                yield
            finally:
                self._is_loaded = False

    def inputs_for(self, probe: Probe) -> list[Array]:
        return [probe.feed[index] for index in self.input_order]

    def sample_pairs(self) -> Sequence[Pair]:
        """Return the first output of the model and of the file, on each sample."""
        return LazyList(self._sample_answers, lambda item: Pair(item[0].expected[0], item[1][0]))

    def _answer(self, probe: Probe) -> Answer:
        try:
            outputs = self.runtime.infer(self.inputs_for(probe))
        except InferenceFailed as error:
            return Verdict.not_comparable(f"it fails: {error}")
        return self.prober.stored(list(outputs), probe.sample)

    def _judge(self, probe: Probe, answer: Answer, reruns: Reruns | None = None) -> Verdict:
        if isinstance(answer, Verdict):
            return answer
        actual, reruns = list(answer), reruns or self.prober.reruns(probe)
        verdict = self.comparison.judge(probe.expected, actual, reruns, probe.kind)
        if probe.sample and probe.output_shapes[0] == actual[0].shape:
            self._sample_answers.append((probe, answer))
        for info, array in zip(interface.read(self.onnx_model.graph.output), actual, strict=True):
            if verdict.passed and not _has_declared_shape(array, info, probe):
                return Verdict.not_comparable(
                    f"{info.name} is declared as {info.shape} but is {list(array.shape)}"
                )
        return verdict

    def _require_same_counts(self) -> None:
        has = len(interface.inputs_of(self.onnx_model)), len(self.onnx_model.graph.output)
        wanted = len(self.input_order), len(self.comparison.names)
        if has != wanted:
            raise VerificationError(
                f"The file has {has[0]} inputs and {has[1]} outputs, "
                f"and the model has {wanted[0]} and {wanted[1]}."
            )


def require_valid(path: Path) -> None:
    try:
        onnx.checker.check_model(native_name(path), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CannotLoad(f"The file fails the ONNX checker: {brief(error)}") from error


def _report_progress(probe: Probe, number: int, count: int) -> None:
    """Report the probes that take a while. A line for each would fill up a log."""
    is_due = not probe.sample or number % _SAMPLES_PER_PROGRESS_LINE == 0
    if number == 1 or (is_due and probe.feed[0].size > _SLOW_PROBE_VALUES):
        context.progress(f"Verifying: {probe.label} ({number} of {count})")


def _has_declared_shape(array: Array, declared: TensorInfo, probe: Probe) -> bool:
    if len(declared.shape) != array.ndim:
        # A rank that changes with the sizes cannot be declared.
        return True
    return all(
        size == (probe.sizes.get(dim, size) if isinstance(dim, str) else dim)
        for dim, size in zip(declared.shape, array.shape, strict=True)
    )
