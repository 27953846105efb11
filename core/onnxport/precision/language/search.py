"""Looks for the smallest file of a language model that passes the gate on texts."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport._runner import network, state
from onnxport._support import context
from onnxport._support.arrays import ArrayStore
from onnxport._support.this_process import release_free_memory
from onnxport.answers.stage import running
from onnxport.graph import editing, metadata, store
from onnxport.graph.packing import ModelFile
from onnxport.options import Options
from onnxport.precision import fp16
from onnxport.precision.language import ladders
from onnxport.precision.language.gate import DIVERGENCE, PERPLEXITY, TextGate, tell_if_too_few
from onnxport.precision.language.ladders import Ladder
from onnxport.precision.language.texts import Corpus, Part, gather_texts
from onnxport.precision.search import Approximated, library_errors
from onnxport.precision.source import Source
from onnxport.precision.trials import speed_of
from onnxport.result import Approximation, Result, Score, TargetCheck, Trial
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, Runtime, active
from onnxport.runtimes.targets.target_process import TargetProcess
from onnxport.verifying.check import require_valid
from onnxport.verifying.operators import forbidden_operator

_AIM, _NEAR_ENOUGH = 0.9, 0.8
"""As shares of the gate's limit: where the next trial is aimed, and where a passed one stands."""
_WELL_INSIDE = 0.8
"""After a miss on the held-out texts, the share of the gate's limit that a file may take there."""
_MOST_REFINEMENTS = 2
_TOKENS_ELSEWHERE = 48
"""Of each text, on a target and as fp16 hardware would round. There each call copies the cache."""


def approximate_language_model(
    exact: ModelFile,
    described: Result,
    options: Options,
    targets: Mapping[TargetProcess, TargetCheck],
) -> Approximated:
    """Convert the graph of `exact`, and compare each result with its verified file."""
    source, calls = Source.open(exact.graph_path), _network(described)
    # The runner binds its cache to the session, so that must be in this process.
    runtime = replace(OnnxRuntime.from_options(options), is_isolated=False, spins=True)
    with tempfile.TemporaryDirectory(dir=source.folder) as folder, library_errors():
        corpus = _corpus(exact, calls, runtime, options, ArrayStore(Path(folder)))
        release_free_memory()
        if options.precision == "int4":
            ladder = ladders.int4_ladder(source, calls, corpus.calibration, runtime)
        elif options.precision == "int8":
            ladder = ladders.int8_ladder(source)
        else:
            ladder = ladders.fp16_ladder(source, calls, corpus.choosing.texts, runtime)
        release_free_memory()
        judge = _Judge(
            source.folder,
            ladder,
            TextGate(options.max_perplexity, options.min_agreement),
            corpus,
            calls,
            replace(runtime, keeps_memory=True),
            options.forbid_op,
            options.output_path(),
            list(targets),
        )
        trials = _search(ladder, judge.trial, options.trials)
        step, last = list(trials.items())[-1]
        file = judge.written[-1] if last.passed and last.is_held_out else None
    if file:
        tell_if_too_few(corpus.held_out.texts)
        if turned_down := sum(trial.is_held_out for trial in trials.values()) - 1:
            context.caveat(
                f"The held-out texts turned down {turned_down} of the files before this one, so "
                "its figures are a little flattering."
            )
        feed = list(corpus.held_out.texts[0].first(1).feeds(calls, calls.filled(1))[0].values())
        trials[step] = replace(last, speed=speed_of(runtime, exact.path, file.path, feed))
    approximation = Approximation(
        precision=options.precision,
        quantization=None if options.precision == "fp16" else "weights",
        symmetric=False,
        runtime=runtime.description,
        calibration_samples=sum(len(batch.tokens) for batch in corpus.calibration),
        choosing_samples=corpus.choosing.count,
        held_out_samples=corpus.held_out.count,
        generated_samples=not corpus.has_samples,
        layers=len(ladder.layers),
        out_of_range=sorted(ladder.out_of_range),
        float32_bytes=store.size_of(exact.path),
        trials=list(trials.values()),
        positions=sorted(ladder.positions),
        kept_in=ladder.kept_in,
    )
    checks = [
        replace(check, verdict="approximation", gate=scores)
        if file and (scores := judge.on_targets.get((step, target.name)))
        else check
        for target, check in targets.items()
    ]
    return Approximated(approximation, file, checks)


def _network(described: Result) -> network.Network:
    """Describe the calls of a file. `running` then gives the network a runtime to make them."""
    inputs, outputs = (
        [network.Tensor(info.name, info.dtype, info.shape) for info in infos]
        for infos in (described.inputs, described.outputs)
    )
    ranges = {a.name: network.AxisRange(a.min, a.max, a.multiple) for a in described.axes}
    calls = network.Network(inputs, outputs, lambda feed: [], ranges)
    return replace(calls, state=state.read_pairs(map(asdict, described.state), calls))


def _corpus(
    exact: ModelFile,
    calls: network.Network,
    runtime: OnnxRuntime,
    options: Options,
    arrays: ArrayStore,
) -> Corpus:
    steps, calibrates = metadata.recorded_steps(exact.graph()), options.precision == "int4"
    assert steps is not None
    with running(replace(runtime, keeps_memory=True), exact.path, calls) as float32:
        given = options.samples, options.held_out
        return gather_texts(float32, steps, *given, calibrates, arrays, options.seed)


def _search(ladder: Ladder, trial: Callable[[int, bool], Trial], most: int) -> dict[int, Trial]:
    """Choose a step, and run it on the held-out texts. One that passes there comes last.

    `trial` takes a step, and whether to use the held-out texts. A file that misses on those is
    turned down, and the next must leave room for what they add, and more.
    """
    trials, room = dict[int, Trial](), 1.0
    while (step := _climb(ladder, trial, most, trials, room)) is not None:
        context.progress(f"Running the chosen file on the held-out texts ({_kept(ladder, step)})")
        chosen = trials.pop(step)
        trials[step] = trial(step, True)
        if trials[step].passed:
            break
        room = _WELL_INSIDE * min(room, max(_load(chosen), 1e-6) / _load(trials[step]))
    return trials


def _climb(
    ladder: Ladder,
    trial: Callable[[int, bool], Trial],
    most: int,
    trials: dict[int, Trial],
    room: float,
) -> int | None:
    """Add to `trials` until a step passes without much to spare, and return that step.

    It may take the share `room` of the gate's limit. The divergence falls about in line with the
    damage of the layers that are not kept.
    """
    left = np.cumsum([0.0, *ladder.damages[::-1]])[::-1]
    # To keep every layer in float32 would be no approximation.
    top = len(ladder.layers) - (ladder.kept_in == "float32")
    turned_down = max((step for step, made in trials.items() if made.is_held_out), default=-1)

    def load(step: int) -> float:
        return _load(trials[step]) / (_WELL_INSIDE if trials[step].is_held_out else room)

    refinements = 0
    while True:
        passing = [step for step in trials if step > turned_down and trials[step].passed]
        passed = min((step for step in passing if load(step) <= 1), default=top + 1)
        failed = max((step for step in trials if step < passed), default=-1)
        refinements += passed <= top
        is_near = passed <= top and load(passed) >= _NEAR_ENOUGH
        if len(trials) >= most or (trials and passed - failed == 1):
            return passed if passed <= top else max(passing, default=None)
        if is_near or refinements > _MOST_REFINEMENTS:
            return passed
        if failed < 0:
            step = 0 if trials else ladder.first_step
        else:
            high, low = load(failed), load(passed) if passed <= top else 0.0
            floor = left[min(passed, len(left) - 1)]
            wanted = floor + (left[failed] - floor) * (_AIM - low) / max(high - low, 1e-9)
            step = int(np.searchsorted(-left, -wanted))
            if passed > top:
                # Whatever the estimates say, the last trial must have reached the top.
                step = max(step, failed - (failed - top) // (most - len(trials)))
            step = min(max(step, failed + 1), passed - 1)
        context.progress(
            f"Trial {len(trials) + 1} of at most {most}: {_kept(ladder, step)}"
            + "".join(f", after {made.weakest}" for made in [*trials.values()][-1:])
        )
        trials[step] = trial(step, False)


def _kept(ladder: Ladder, step: int) -> str:
    return f"{step} of {len(ladder.layers)} layers in {ladder.kept_in}"


def _load(trial: Trial) -> float:
    """Return the largest share of its limit that a figure takes. Above 1, the trial has failed."""
    shares = [1.01] if not trial.passed else []
    for score in trial.scores:
        if score.measure == DIVERGENCE:
            shares.append(score.value / max(score.required, 1e-9))
        elif score.measure == PERPLEXITY:
            shares.append((score.value - 1) / (score.required - 1))
        else:
            shares.append((1 - score.value) ** 2 / max(1 - score.required, 1e-3) ** 2)
    return max(shares, default=0.0)


@dataclass(frozen=True)
class _Judge:
    folder: Path
    ladder: Ladder
    gate: TextGate
    corpus: Corpus
    calls: network.Network
    runtime: OnnxRuntime
    forbidden: Collection[str]
    output: Path
    targets: Sequence[TargetProcess]
    on_targets: dict[tuple[int, str], list[Score]] = field(default_factory=dict)
    written: list[ModelFile] = field(default_factory=list)
    """The file of each trial. Only the last is still there."""

    def write(self, model: ir.Model) -> ModelFile:
        """Write a model as users would get it, in place of the one before."""
        proto, path = editing.to_proto(model), self.folder / "approximation.onnx"
        if error := forbidden_operator(proto, self.forbidden, {}):
            raise error
        shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        self.written.append(ModelFile.pack(store.save(proto, path), self.output))
        return self.written[-1]

    def trial(self, step: int, is_held_out: bool) -> Trial:
        part = self.corpus.held_out if is_held_out else self.corpus.choosing
        file = self.write(model := self.ladder.convert(step))
        require_valid(file.path)
        with running(self.runtime, file.path, self.calls) as calls:
            scores = self.gate.scores(calls, part.texts)
            # The further checks are only for a file that is good so far.
            scores += self.gate.scores(calls, part.long) if _pass(scores) else []
        if _pass(scores) and self.ladder.setting == "fp16" and self.runtime.is_on_cpu:
            path = editing.save(fp16.rounding_each_tensor(model), self.folder / "rounded.onnx")
            hardware = replace(self.runtime, optimizes=False)
            scores += self._elsewhere(hardware, path, part, "rounded as fp16 hardware does")
        problem = ""
        for target in self.targets:
            if _pass(scores) and not problem:
                problem = self._problem_on(target, file.path, part, step)
        kept, size = self.ladder.layers[:step], store.size_of(file.path)
        passed = _pass(scores) and not problem
        return Trial(
            self.ladder.setting, kept, size, scores, passed, problem, is_held_out=is_held_out
        )

    def _elsewhere(self, runtime: Runtime, path: Path, part: Part, label: str) -> list[Score]:
        starts = [replace(t.first(_TOKENS_ELSEWHERE), label=label) for t in part.texts]
        with running(runtime, path, self.calls) as calls:
            return self.gate.scores(replace(calls, session=None), starts)

    def _problem_on(self, target: TargetProcess, path: Path, part: Part, step: int) -> str:
        where = f"on --target {target.name}"
        try:
            if target.info.why_not_run:
                with active(target, path):
                    return ""
            scores = self.on_targets[step, target.name] = self._elsewhere(target, path, part, where)
        except CannotLoad as error:
            return f"{where}, it does not load: {error.message}"
        except InferenceFailed as error:
            return f"{where}, it fails: {error}"
        return "" if _pass(scores) else f"{where}, it misses the gate"


def _pass(scores: Sequence[Score]) -> bool:
    return all(score.margin >= 0 for score in scores)
