"""Reads the inputs from a bundle's metadata, and collects what a consumer must reproduce."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

import onnxport
from onnxport import InputError
from onnxport_monai.source import Signal

_TYPICAL_SIZE = 64
"""Used for a size like `16*n`. With n = 1, the feature maps are too small for a good check."""
_INTEGERS = {"long": "int64", "int": "int64", "int64": "int64", "int32": "int32"}
_FACTS = {
    "Spacing": {"spacing": "pixdim"},
    "Orientation": {"orientation": "axcodes"},
    "Inferer": {"patch_size": "roi_size", "patch_overlap": "overlap"},
}


def data_format(metadata: dict[str, Any], network_id: str) -> dict[str, Any]:
    own = f"{network_id.removesuffix('_def')}_data_format"
    found = metadata.get(own) or metadata.get("network_data_format")
    if not isinstance(found, dict) or not found.get("inputs"):
        raise InputError(
            f"The bundle's metadata does not describe the inputs of {network_id}.",
            f"Add {own} to configs/metadata.json.",
        )
    return found


def inputs(described: dict[str, Any], network: nn.Module, size: Sequence[int]) -> dict[str, Signal]:
    tensors = {
        name: entry for name, entry in described["inputs"].items() if "spatial_shape" in entry
    }
    signals = {name: _signal(name, entry, size) for name, entry in tensors.items()}
    # Some diffusion bundles do not list the timestep that their network also takes.
    parameters = list(inspect.signature(network.forward).parameters)
    if parameters[len(signals) : len(signals) + 1] == ["timesteps"]:
        signals["timesteps"] = Signal(None, (), "int64", (0, 999))
    return signals


def _signal(name: str, entry: dict[str, Any], size: Sequence[int]) -> Signal:
    rank = len(entry["spatial_shape"])
    if size and rank and len(size) not in (1, rank):
        raise InputError(f"{name} has {rank} spatial axes, and --size gives {len(size)}.")
    shape = (list(size) * rank)[:rank] or [_length(name, n) for n in entry["spatial_shape"]]
    channels = int(entry.get("num_channels") or 0)
    has_channels = channels > 1 or (channels == 1 and shape)
    limits = list(entry.get("value_range") or [])
    # float16 in the metadata refers to mixed-precision training. The weights are float32.
    dtype = _INTEGERS.get(str(entry.get("dtype")), "float32")
    values = (float(limits[0]), float(limits[1])) if len(limits) == 2 else None
    return Signal(channels if has_channels else None, shape, dtype, values)


def _length(name: str, length: Any) -> int:
    """An integer, `*`, or a product of numbers, variables and their powers: `16*n`, `2**p*n`."""
    text = str(length).replace(" ", "").replace("**", "^")
    if text == "*":
        return _TYPICAL_SIZE
    if not re.fullmatch(r"(\d{1,6}|[a-z])(\^(\d|[a-z]))?(\*(\d{1,6}|[a-z])(\^(\d|[a-z]))?)*", text):
        raise InputError(f"The size {length!r} of {name} cannot be read.", "Give it with --size.")
    value = 0
    for variable in range(1, _TYPICAL_SIZE + 1):
        value = 1
        for factor in re.sub("[a-z]", str(variable), text).split("*"):
            base, _, power = factor.partition("^")
            value *= int(base) ** int(power or 1)
        if value >= _TYPICAL_SIZE:
            break
    return value


def scaled(
    signals: dict[str, Signal], steps: list[dict[str, Any]], read: Callable[[Any], Any]
) -> dict[str, Signal]:
    """Some bundles state the range of the raw image. The network gets that of the last scaling."""
    last: dict[str, Any] = next(
        (step for step in reversed(steps) if "Intensity" in step["_target_"]), {}
    )
    name, first = next(iter(signals.items()))
    kind = last.get("_target_", "").rpartition(".")[2]
    if kind.startswith("NormalizeIntensity"):  # Its values have no bounds.
        return signals | {name: replace(first, range=None)}
    if re.fullmatch("ScaleIntensity[dD]?", kind):
        last = {"minv": 0, "maxv": 1, **last}
    low, high = (read(last.get(a, last.get(b))) for a, b in (("b_min", "minv"), ("b_max", "maxv")))
    if low is None or high is None:
        return signals
    return signals | {name: replace(first, range=(float(low), float(high)))}


def for_consumers(
    described: dict[str, Any],
    signals: dict[str, Signal],
    steps: list[dict[str, Any]],
    read: Callable[[Any], Any],
    is_fixed: bool,
) -> dict[str, Any]:
    """`steps` are components of the config, and `read` resolves their references."""
    first = next(iter(signals.values()))
    facts: dict[str, Any] = {"patch_size": list(first.size), "value_range": first.range}
    names = [step["_target_"].rpartition(".")[2] for step in steps]
    for name, step in zip(names, steps, strict=True):
        for kind, keys in _FACTS.items():
            if kind in name:
                facts |= {fact: read(step[key]) for fact, key in keys.items() if key in step}
        if "Intensity" not in name:
            continue
        own = [key for key in step if key[0] != "_" and key not in ("keys", "transforms")]
        settings = onnxport.public_settings({key: read(step[key]) for key in own})
        if re.match("ScaleIntensityRanged?$|ScaleIntensityRangeD$", name):
            facts["intensity_window"] = settings
        else:
            facts.setdefault("intensity_transforms", []).append({name: settings})
    if isinstance(facts["patch_size"], int):
        facts["patch_size"] = [facts["patch_size"]] * len(first.size)
    if is_fixed and (own := facts["patch_size"]) != list(first.size):
        facts |= {"patch_size": list(first.size), "bundle_patch_size": own}
        onnxport.notice(f"The bundle infers on patches of {own}. To match it, pass that as --size.")
    facts["preprocessing"] = [name for name in names if name != "Compose" and "Inferer" not in name]
    for fact, side in (("input_channels", "inputs"), ("labels", "outputs")):
        entries = described.get(side, {})
        channels = {
            name: entry["channel_def"] for name, entry in entries.items() if "channel_def" in entry
        }
        facts[fact] = next(iter(channels.values())) if len(channels) == 1 else channels
    return {fact: value for fact, value in facts.items() if value not in (None, [], {})}
