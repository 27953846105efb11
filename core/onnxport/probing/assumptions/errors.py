"""The errors for a value or a size that a file would hold as a constant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxport.building.inputs.syntax import format_dynamic, format_sizes
from onnxport.building.model.source_files import is_own_code
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.assumptions.recording import STATE, Escape, Kind
from onnxport.spec import Sizes

if TYPE_CHECKING:
    from onnxport.probing.assumptions.sizes import BrokenAssumption
    from onnxport.probing.prober import Prober

_MAX_LINES_SHOWN = 5


class FalseAssumption(VerificationError):
    """The file passes its probes, but holds fixed what changes with the sizes."""

    branches_at: Sizes | None = None
    """Where the model takes another branch, if an If could mend the file."""


def described(escape: Escape) -> str:
    """Return the line at which a value leaves the graph, and what is assumed about it."""
    lines = ["" if escape.call == STATE else str(escape.location)]
    if assumption := escape.assumption:
        if (assumption.location.file, assumption.location.line) != escape.line:
            lines.append(str(assumption.location))
        lines.append(f"  assumes that {assumption.text}")
    elif escape.is_truth:
        lines.append(f"  assumes that it is {str(escape.value).lower()}")
    elif isinstance(escape.value, int | float):
        lines.append(f"  assumes that it is {escape.value:.6g}")
    return "\n".join(filter(None, lines))


def size_error(broken: Sequence[BrokenAssumption], prober: Prober) -> FalseAssumption:
    condition, turn = broken[0].condition, broken[0].turn
    name, location = turn.axis, condition.assumption.location
    last, axis = turn.before[name], prober.axes[name]
    suggestions = []
    if last != prober.base[name]:
        within = replace(axis, max=last) if turn.after[name] > last else replace(axis, min=last)
        suggestions.append(Suggestion("It holds with", {"dynamic": [format_dynamic(within)]}))
    others = [other for other in prober.axes if other != name]
    suggestions.append(Suggestion("Fix the axis with", {"static": True, "dynamic": others}))
    fix = "Keep the size out of Python's own lists, loops and NumPy."
    if condition.kind in (Kind.TAKEN, Kind.SPELLED):
        fix += f" If nothing that the model returns depends on it, pass --accept {location.short}"
    error = FalseAssumption(
        f"The file holds a number from the example's size as a constant:\n{location}\n"
        f"  assumes that {condition.assumption.text}\n"
        f"That is false at {format_sizes(turn.after, unlike=prober.base)}.",
        fix,
        suggestions=suggestions,
    )
    if all(found.condition.kind is Kind.COMPARED for found in broken):
        error.branches_at = turn.after
    return error


def leak_error(leaks: Sequence[Escape], capture: str | None = None) -> VerificationError:
    """`capture` is that of the strategy that would export the model with the lines accepted."""
    ordered = _places(leaks)
    lines = [
        "A value of the input leaves the graph, so the file would hold the example's value as a "
        "constant:",
        *map(described, ordered[:_MAX_LINES_SHOWN]),
    ]
    if len(ordered) > _MAX_LINES_SHOWN:
        lines.append(f"  and at {len(ordered) - _MAX_LINES_SHOWN} more lines")
    own = [leak for leak in leaks if is_own_code(leak.location.file)]
    fixes = [_suggested_rewrite(own[0])] if own else []
    if len(own) < len(leaks):
        # Nobody can vouch for a value in code that they did not write.
        fixes.append(
            "Where a library reads the value, replace that call or leave it out of the exported "
            "model."
        )
        return VerificationError("\n".join(lines), "\n".join(fixes))
    accept = Suggestion(
        "If it is the same for every real input, pass",
        {"accept": [leak.location.short for leak in ordered]},
        capture,
    )
    return VerificationError("\n".join(lines), "\n".join(fixes), suggestions=[accept])


def unforced_branch_error(leaks: Sequence[Escape]) -> VerificationError:
    """For a finished file with If nodes, which may well hold each path."""
    places = _places(leaks)
    return VerificationError(
        "\n".join(
            [
                "The model branches on values, and the file cannot be forced down each path:",
                *map(described, places[:_MAX_LINES_SHOWN]),
            ]
        ),
        "onnxport run checks each path as it exports.",
        suggestions=[
            Suggestion(
                "To check only the paths that the probes take, pass",
                {"accept": [place.location.short for place in places]},
            )
        ],
    )


def _places(leaks: Sequence[Escape]) -> list[Escape]:
    places: dict[tuple[str, int], Escape] = {}
    for leak in leaks:
        places.setdefault(leak.line, leak)
    # The user's own lines come first, since those are the ones that they can change.
    return sorted(places.values(), key=lambda leak: not is_own_code(leak.location.file))


def _suggested_rewrite(leak: Escape) -> str:
    if isinstance(leak.value, bool):
        return "Compute both branches and choose with torch.where(condition, a, b)."
    if isinstance(leak.value, np.ndarray | list):
        return "Do this step with torch operators instead of NumPy or Python lists."
    if leak.call in ("__index__", "unbind", "__len__", "shape", "size"):
        return (
            "Keep counts as tensors (mask.sum(), mask.any()), choose with torch.where, and "
            "replace loops over selected rows with masks."
        )
    return "Keep it a tensor: drop .item(), float() or torch.tensor(), and choose with torch.where."
