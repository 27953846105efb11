"""Loads a checkpoint into a model: wholly, or not at all."""

from __future__ import annotations

import difflib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import context
from onnxport.building.weights.checkpoint import read_checkpoint
from onnxport.errors import InputError, brief, listing
from onnxport.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class UnloadedWeights:
    """The tensors of a model that a checkpoint lacks, or has in another shape."""

    tensors: dict[str, Tensor]
    misfits: dict[str, str]
    ignored: set[str]

    def require_unused(self, unused: set[int]) -> None:
        """`unused` holds the ids of the tensors that inference does not read."""
        if needed := [name for name, tensor in self.tensors.items() if id(tensor) not in unused]:
            raise _mismatch(needed, self.misfits, [])
        if spare := [name for name in self.tensors if name not in self.ignored]:
            context.notice(f"Not loaded, and not used by inference: {listing(spare)}.")


_unloaded: ContextVar[list[UnloadedWeights] | None] = ContextVar("unloaded", default=None)


@contextmanager
def collecting_unloaded() -> Iterator[list[UnloadedWeights]]:
    """Inside, `load_weights` lists the weights that a checkpoint lacks instead of raising."""
    collected: list[UnloadedWeights] = []
    token = _unloaded.set(collected)
    try:
        yield collected
    finally:
        _unloaded.reset(token)


def load_weights(
    model: nn.Module,
    options: Options,
    checkpoint: Path | Any = None,
    *,
    ignore: Sequence[str] = (),
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None,
) -> None:
    """Load `--weights`, or `checkpoint`: a path, or what `read_checkpoint` returned.

    Keys that match a pattern in `ignore` are left out. `convert` can rename the rest. A key that
    the model has no place for is an error, and so is a weight that inference uses and the file
    lacks or has in another shape. With `--random-weights` this does nothing.
    """
    from onnxport.building.weights.matching import find_state

    if options.random_weights:
        return
    if checkpoint is None or isinstance(checkpoint, Path):
        checkpoint = read_checkpoint(options, checkpoint)

    def is_ignored(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in (*ignore, *options.ignore_weights))

    state = {
        name: tensor
        for name, tensor in find_state(checkpoint, model.state_dict(), options.weights_key).items()
        if not is_ignored(name)
    }
    state = convert(state) if convert else state
    own = model.state_dict(keep_vars=True)
    misfits = {
        name: f"{name} is {list(state.pop(name).shape)}, the model's is {list(own[name].shape)}"
        for name in list(state)
        if name in own and _shapes_differ(own[name], state[name])
    }
    missing, extra = _load(model, state)
    if not missing and not extra:
        return
    collected = _unloaded.get()
    if extra or not state.keys() & own.keys() or collected is None:
        raise _mismatch(missing, misfits, extra)
    tensors = {name: own[name] for name in missing}
    collected.append(UnloadedWeights(tensors, misfits, set(filter(is_ignored, missing))))


def _shapes_differ(own: Tensor, stored: Tensor) -> bool:
    from torch import nn

    return not nn.parameter.is_lazy(own) and own.shape != stored.shape


def _load(model: nn.Module, state: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Goes through `load_state_dict`, so that the model's own conversions of old keys apply."""
    import torch

    own = model.state_dict(keep_vars=True)
    versioned: Any = OrderedDict(state)
    if own.keys() <= state.keys():  # current keys: tell each layer that it has nothing to convert
        versioned._metadata = getattr(own, "_metadata", None)
    try:
        outcome = model.load_state_dict(versioned, strict=False)
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"The checkpoint does not fit the model: {brief(error)}") from error
    # A tied weight is stored once, and a buffer that the model computes itself needs no value.
    loaded = {id(tensor) for name, tensor in own.items() if name not in outcome.missing_keys}
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    missing = [
        name
        for name in outcome.missing_keys
        if isinstance(own.get(name), torch.Tensor)
        and id(own[name]) not in loaded
        and not name.endswith("num_batches_tracked")
    ]
    return missing, [name for name in outcome.unexpected_keys if name not in computed]


def _mismatch(missing: list[str], misfits: dict[str, str], extra: list[str]) -> InputError:
    lines = ["The checkpoint does not fit the model."]
    if absent := [name for name in missing if name not in misfits]:
        lines.append(f"  It lacks {len(absent)}: {listing(_near(n, extra) for n in absent[:4])}")
    if wrong := [misfits[name] for name in missing if name in misfits]:
        lines.append(f"  {len(wrong)} in another shape: {'; '.join(wrong[:3])}")
    if extra:
        lines.append(f"  The model has no place for {len(extra)}: {listing(extra, 4)}")
    fix = "Build the model with the settings that it was trained with, or give its own checkpoint."
    if extra and not missing:
        patterns = " ".join(dict.fromkeys(f"'{_pattern(name)}'" for name in extra[:40]))
        fix += f"\nIf only training used those, pass --ignore-weights {patterns[:200]}"
    return InputError("\n".join(lines), fix)


def _near(name: str, extra: list[str]) -> str:
    close = difflib.get_close_matches(name, extra, n=1)
    return f"{name} (nearest: {close[0]})" if close else name


def _pattern(name: str) -> str:
    return ".".join(name.split(".")[:-1][:2]) + ".*" if "." in name else name
