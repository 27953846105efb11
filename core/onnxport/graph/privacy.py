"""The list of what may go into a file's record. People hand the file to strangers.

Numbers and switches may always go in. Text may go in only at the places that are listed here, so a
new field or option is private until somebody lists it. The report has all that is withheld.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

WITHHELD = "(withheld)"
_SCORE = ("output", "measure", "part")
# A place is the keys that lead to it, without positions in lists. All below it counts too.
_PUBLIC_TEXT = {
    "": (
        *("status", "digest", "versions", "plugins", "exporter"),
        *("inputs", "outputs", "axes", "state", "end_to_end"),
    ),
    "options": (
        *("dynamic", "input_names", "output_names", "outputs", "pixels", "input_format"),
        *("precision", "quantization", "measure", "device", "provider", "exporter"),
        *("target", "forbid_op"),
    ),
    "weights": ("source", "sha256", "revision"),
    "weights.checkpoints": ("sha256",),
    # Caveats are onnxport's own sentences. `context.caveat` keeps their details out.
    "verification": (
        *("runtime", "constant_outputs", "unused_inputs", "accepted_lines", "caveats", "paths"),
    ),
    "verification.probes": ("kind",),
    "verification.sequences": ("label",),
    "answers": ("caveats", "not_checked"),
    "approximation": (
        *("precision", "quantization", "runtime", "out_of_range", "positions", "kept_in"),
    ),
    "approximation.trials": ("setting", "float_layers"),
    "approximation.trials.scores": _SCORE,
    "targets": ("target", "runtime", "verdict", "default_precision", "reason"),
    "targets.gate": _SCORE,
}


def public(value: Any, place: str = "") -> Any:
    """Return a part of the record with all other text replaced, so that it keeps its keys."""
    parent, _, key = place.rpartition(".")
    if key in _PUBLIC_TEXT.get(parent, ()) or isinstance(value, int | float | None) or value == "":
        return value
    if isinstance(value, list | tuple):
        return [public(item, place) for item in value]
    # The keys inside an option's value are the user's text too.
    if isinstance(value, dict) and parent != "options":
        return {name: public(item, f"{place}.{name}".lstrip(".")) for name, item in value.items()}
    return WITHHELD


def public_settings(settings: Mapping[str, Any], words: Collection[str] = ()) -> dict[str, Any]:
    """Return those settings of a framework's config that may go into a file's metadata.

    Numbers and switches stay. Text stays only under the keys in `words`, since any other may be a
    path, or the address and key of a storage service.
    """

    def is_public(key: str, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(is_public(key, item) for item in value)
        return key in words or isinstance(value, int | float | Mapping | None)

    def cleaned(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(cleaned, value))
        return public_settings(value, words) if isinstance(value, Mapping) else value

    plain = {key: v.tolist() if hasattr(type(v), "tolist") else v for key, v in settings.items()}
    return {key: cleaned(value) for key, value in plain.items() if is_public(key, value)}
