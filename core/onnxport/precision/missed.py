"""The error for a search in which no trial met the gate, and the advice that goes with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from onnxport._support import context
from onnxport.errors import VerificationError
from onnxport.precision.gate import Gate
from onnxport.precision.trials import TrialRun, TrialRunner
from onnxport.result import Approximation, Trial

_FIGURES_TRIED = 2
_LOWEST_ADVISED = 0.5
"""A file that agrees less than this is of no use to anyone."""


def missed_gate(found: Approximation) -> VerificationError:
    best = max(found.trials, key=lambda t: (not t.problem, t.weakest.value - t.weakest.required))
    rows = [
        f"  {len(trial.float_layers):3} of {found.layers} layers in float32, "
        f"{trial.size_bytes / found.float32_bytes:4.0%} of the size: "
        f"{trial.problem or trial.weakest}{'  <- the best' if trial is best else ''}"
        for trial in found.trials
    ]
    kind = "generated inputs" if found.generated_samples else "held-out samples"
    return VerificationError(
        f"No {found.precision} file met the gate on {found.held_out_samples} {kind}, which asks "
        f"for {best.weakest.measure} {best.weakest.required:g}:\n" + "\n".join(rows),
        _advice(found, best),
    )


def _advice(found: Approximation, best: Trial) -> str:
    higher = "fp16" if found.precision == "int8" else "fp32"
    if found.passing_agreement:
        return (
            f"If that is enough, pass --min-agreement {found.passing_agreement:g}. "
            f"Otherwise, try --precision {higher}"
        )
    other = "a narrower range with --dynamic" if best.problem else "other --outputs or --measure"
    return f"Things to try, none of them tested: --precision {higher}, or {other}."


def passing_agreement(
    runner: TrialRunner, runs: list[TrialRun], gate_for: Callable[[float], Gate]
) -> float | None:
    """A `--min-agreement` under which the best trial passes, shown by running it again.

    Its scores alone do not tell: the option leaves some outputs as they are, and a lower figure can
    bring in a further requirement.
    """
    best = max(runs, key=lambda run: (not run.trial.problem, _needed(runner.gate, run.trial)))
    gate, trial, tried = runner.gate, best.trial, runner.gate.requirements[0].required
    for _ in range(_FIGURES_TRIED):
        figure = math.floor(_needed(gate, trial) * 1000) / 1000
        if not _LOWEST_ADVISED <= figure < tried:
            return None
        context.progress(f"Trying --min-agreement {figure:g}")
        # The notices of this gate are not about the run that the user asked for.
        with context.recording(context.RunContext()):
            gate = gate_for(figure)
            run = replace(runner, gate=gate).run(best.setting, best.kept)
        if run is None or run.trial.passed:
            return figure if run else None
        trial, tried = run.trial, figure
    return None


def _needed(gate: Gate, trial: Trial) -> float:
    figures = (
        wanted.agreement_needed(score.value)
        for wanted, score in zip(gate.requirements, trial.scores, strict=True)
        if score.value < score.required
    )
    return min(figures, default=1.0)
