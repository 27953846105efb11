"""The error for a search in which no trial met the gate, and the advice that goes with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from onnxport._support import context
from onnxport.errors import VerificationError
from onnxport.precision.gate_maker import Gates
from onnxport.precision.trials import TrialRun, TrialRunner
from onnxport.result import Approximation, Trial

_FIGURES_TRIED = 3
_LOWEST_ADVISED = 0.5
"""A file that agrees less than this is of no use to anyone."""


def missed_gate(found: Approximation) -> VerificationError:
    """Return the error that lists each trial."""
    best = max(found.trials, key=lambda t: (not t.problem, t.weakest.margin))
    rows = [
        f"  {len(trial.float_layers):3} of {found.layers} layers in {found.kept_in}, "
        f"{trial.size_bytes / found.float32_bytes:4.0%} of the size: "
        f"{_faults(trial)}{'  <- the best' if trial is best else ''}"
        for trial in found.trials
    ]
    kind = "generated inputs" if found.generated_samples else "samples"
    choosing = 0 if best.is_held_out else found.choosing_samples
    count = best.weakest.raw_files or choosing or found.held_out_samples
    kind = f"held-out {kind}" if best.is_held_out and not found.generated_samples else kind
    limit = f"{'at most ' * best.weakest.at_most}{best.weakest.required:.4g}"
    return VerificationError(
        f"No {found.precision} file met the gate on {count} {kind}, which asks "
        f"for {best.weakest.measure} {limit}:\n" + "\n".join(rows),
        _advice(found),
    )


def _faults(trial: Trial) -> str:
    """Describe a trial's faults, so that one at another size does not hide one on the samples."""
    weakest = trial.weakest
    on_samples = str(weakest) if weakest.margin < 0 else ""
    return "; ".join(filter(None, (on_samples, trial.problem)))


def _advice(found: Approximation) -> str:
    """Word the advice, which offers only what has been run."""
    exact = "The float32 graph was verified, so an export without --precision succeeds."
    if not found.passing_agreement:
        return exact
    figure = found.passing_agreement
    return f"{exact}\nIf the best trial is good enough, pass --min-agreement {figure:g}"


def passing_agreement(
    runner: TrialRunner,
    runs: list[TrialRun],
    gates_for: Callable[[float], Gates],
    search: Callable[[TrialRunner], list[TrialRun]],
) -> float | None:
    """Find a `--min-agreement` under which a trial passes, and show that by running it again.

    The scores alone do not tell: the option leaves some outputs as they are, and a lower figure can
    bring in a further requirement. This is no `Suggestion`, whose trial ends at the float32 file.
    """
    gate = runner.gate
    # The layers were ranked with a probe on which the first trial failed. A lower figure may let
    # that probe pass, and then the user's search would try other layers than this one did.
    ranking_may_change = runs[0].failed_probe is not None
    for _ in range(_FIGURES_TRIED):
        best = max(runs, key=lambda run: (not run.trial.problem, run.agreement_needed))
        figure = math.floor(best.agreement_needed * 1000) / 1000
        if not _LOWEST_ADVISED <= figure < gate.required:
            return None
        context.progress(f"Trying --min-agreement {figure:g}")
        # The notices of this gate are not about the run that the user asked for.
        with context.recording(context.RunContext()):
            lenient = replace(runner, gates=gates_for(figure))
            gate = lenient.gate
            if ranking_may_change:
                runs = search(lenient)
            else:
                runs = [lenient.run(best.setting, best.kept) or best]
        if runs[-1].trial.passed:
            return figure
    return None
