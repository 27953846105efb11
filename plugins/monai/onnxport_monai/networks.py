"""Any network of `monai.networks.nets`, by name and arguments."""

from __future__ import annotations

import inspect
from difflib import get_close_matches
from typing import Any

from monai.networks import nets
from torch import nn

import onnxport
from onnxport import InputError
from onnxport_monai import compatibility
from onnxport_monai.layers import convolutions
from onnxport_monai.options import Options
from onnxport_monai.source import Signal, Source
from onnxport_monai.weights import load_weights


def load(options: Options) -> Source:
    kind = _find(options.network or "")
    given = onnxport.read_settings(options.args_file) if options.args_file else {}
    flags = options.model_dump(include=options.model_fields_set & {"in_channels", "out_channels"})
    given |= flags | onnxport.parse_assignments(options.arg)
    given = onnxport.unquote_numbers(kind, given)
    with compatibility.building(kind.__name__, options):
        network = kind(**compatibility.current_arguments(kind, given))
    load_weights(network, options, options.weights)
    return Source(network, {"image": _signal(kind, given, network, options)})


def _find(name: str) -> Any:
    known = [
        key for key, value in vars(nets).items() if callable(value) and not inspect.ismodule(value)
    ]
    if name not in known:
        by_lower = {key.lower(): key for key in sorted(known, reverse=True)}
        close = [by_lower[key] for key in get_close_matches(name.lower(), by_lower, n=3)]
        hint = f"Did you mean {' or '.join(close)}?" if close else "Name a class such as UNet."
        raise InputError(f"monai.networks.nets has no network {name}.", hint)
    return getattr(nets, name)


def _signal(kind: Any, given: dict[str, Any], network: nn.Module, options: Options) -> Signal:
    """Channels and rank come from the arguments, or else from the first convolution."""
    defaults = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
    settings = defaults | given
    first = next(iter(convolutions(network)), None)
    channels, rank = settings.get("in_channels"), settings.get("spatial_dims")
    if not isinstance(channels, int):
        channels = first.in_channels if first else options.in_channels
    if not isinstance(rank, int):
        rank = len(first.kernel_size) if first else len(options.size)
    size = options.size or given.get("img_size")
    if not size:
        example = " ".join(["96"] * (rank or 2))
        raise InputError("The spatial size is not known.", f"Pass it like --size {example}")
    size = [size] if isinstance(size, int) else list(size)
    if len(size) not in (1, rank):
        raise InputError(
            f"The network has {rank} spatial axes, and --size gives {len(size)}.",
            "Give one number for each axis.",
        )
    return Signal(channels, size * (rank // len(size)))
