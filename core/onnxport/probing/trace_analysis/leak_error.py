"""The error for a value of the input that a file would hold as a constant."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxport.building.model.location import Location, is_own_code
from onnxport.errors import Suggestion, VerificationError
from onnxport.probing.trace_analysis.recorder import Escape

_MAX_LINES_SHOWN = 5


def leak_error(leaks: Sequence[Escape], capture: str | None = None) -> VerificationError:
    """`capture` is that of the strategy that would export the model with the lines accepted."""
    ordered = _places(leaks)
    lines = [
        "A value of the input leaves the graph, so the file would hold the example's value as a "
        "constant:",
        *map(str, ordered[:_MAX_LINES_SHOWN]),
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
        {"accept": [location.short for location in ordered]},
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
                *map(str, places[:_MAX_LINES_SHOWN]),
            ]
        ),
        "onnxport run checks each path as it exports.",
        suggestions=[
            Suggestion(
                "To check only the paths that the probes take, pass",
                {"accept": [place.short for place in places]},
            )
        ],
    )


def _places(leaks: Sequence[Escape]) -> list[Location]:
    places: dict[tuple[str, int], Location] = {}
    for leak in leaks:
        places.setdefault((leak.location.file, leak.location.line), leak.location)
    # The user's own lines come first, since those are the ones that they can change.
    return sorted(places.values(), key=lambda location: not is_own_code(location.file))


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
