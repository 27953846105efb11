"""Loads a checkpoint into a model without guessing, and refuses one that does not fit.

Plugins import this for `--help` too, so torch is imported inside the functions.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxport._support import context
from onnxport.building.weights.checkpoint import (
    UnloadedWeights,
    WeightsLoaded,
    current_log,
    leading_values,
    read_and_record,
)
from onnxport.errors import InputError, brief, did_you_mean, listing
from onnxport.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn
_State = dict[str, "Tensor"]
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_TRAINING_STATE = re.compile("optim|sched|scaler|loss|metric|callback|loop|rng|random|best|step")
_WRAPPERS = ("module", "_orig_mod")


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
    if options.random_weights:
        return
    log, key = current_log(), options.weights_key
    ignore = [*ignore, *options.ignore_weights]
    if checkpoint is None or isinstance(checkpoint, Path):
        file, contents = read_and_record(checkpoint or options.weights, options.trust_pickle)
        _fill(model, contents, key, ignore, convert)
        file.require_unchanged()  # the tensors were mapped, so their bytes were read only now
        files = [file]
    else:
        if log:
            log.require_files_unchanged()
        _fill(model, checkpoint, key, ignore, convert)
        reads = log.reads if log else []
        files = [read.file for read in reads if read.contents is checkpoint]
    if log:
        values = leading_values(model)
        log.loads += [WeightsLoaded(file.absolute_path, model, values) for file in files]


def _fill(
    model: nn.Module,
    checkpoint: Any,
    key: str | None,
    ignore: Sequence[str],
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None,
) -> None:

    def is_ignored(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in ignore)

    state = {
        name: tensor
        for name, tensor in _find_state(checkpoint, model.state_dict(), key).items()
        if not is_ignored(name)
    }
    state = convert(state) if convert else state
    own = model.state_dict(keep_vars=True)
    wrong_shapes = {}
    for name in [name for name in state if name in own and _shapes_differ(own[name], state[name])]:
        stored = list(state.pop(name).shape)
        wrong_shapes[name] = f"{name} is {stored}, the model's is {list(own[name].shape)}"
    missing, extra = _load(model, state)
    if not missing and not extra:
        return
    log = current_log()
    if extra or not state.keys() & own.keys() or log is None:
        raise _mismatch(missing, wrong_shapes, extra)
    # Checkpoints often lack a head that only training uses. The first run shows which are used.
    tensors = {name: own[name] for name in missing}
    error_for = partial(_mismatch, wrong_shapes=wrong_shapes, extra=[])
    ignored = [name for name in missing if is_ignored(name)]
    log.unloaded.append(UnloadedWeights(tensors, error_for, ignored))


def _shapes_differ(own: Tensor, stored: Tensor) -> bool:
    from torch import nn

    return not nn.parameter.is_lazy(own) and own.shape != stored.shape


def _load(model: nn.Module, state: dict[str, Tensor]) -> tuple[list[str], list[str]]:
    """Load the state, and return the missing and the unexpected keys.

    It goes through `load_state_dict`, so that the model's own conversions of old keys apply.
    """
    import torch

    from onnxport._torch.layers import with_layer_versions

    own = model.state_dict(keep_vars=True)
    if own.keys() <= state.keys():  # the keys are current, so no layer should convert them
        state = with_layer_versions(state, own)
    try:
        outcome = model.load_state_dict(state, strict=False)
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


def _mismatch(missing: list[str], wrong_shapes: dict[str, str], extra: list[str]) -> InputError:
    lines = ["The checkpoint does not fit the model."]
    if absent := [name for name in missing if name not in wrong_shapes]:
        lines.append(
            f"  It lacks {len(absent)}: {listing(_with_nearest(n, extra) for n in absent[:4])}"
        )
    if wrong := [wrong_shapes[name] for name in missing if name in wrong_shapes]:
        lines.append(f"  {len(wrong)} in another shape: {'; '.join(wrong[:3])}")
    if extra:
        lines.append(f"  The model has no place for {len(extra)}: {listing(extra, 4)}")
    fix = "Build the model with the settings that it was trained with, or give its own checkpoint."
    if extra and not missing:
        patterns = " ".join(dict.fromkeys(f"'{_ignore_pattern(name)}'" for name in extra[:40]))
        fix += f"\nIf only training used those, pass --ignore-weights {patterns[:200]}"
    return InputError("\n".join(lines), fix)


def _with_nearest(name: str, extra: list[str]) -> str:
    close = difflib.get_close_matches(name, extra, n=1)
    return f"{name} (nearest: {close[0]})" if close else name


def _ignore_pattern(name: str) -> str:
    return ".".join(name.split(".")[:-1][:2]) + ".*" if "." in name else name


def _find_state(contents: Any, wanted: Collection[str], key: str | None) -> _State:
    """Return the checkpoint's tensors, renamed to the model's keys in `wanted` that they match."""
    flat = _flatten(contents)
    if not flat:
        raise InputError("The checkpoint holds no tensors.", "Save the model's state_dict().")
    if key is not None:
        prefix = key.rstrip(".") + "."
        if not (inside := _under(flat, prefix)):
            top_keys = dict.fromkeys(name.partition(".")[0] for name in flat)
            raise InputError(
                f"The checkpoint has no weights under {key}.",
                f"{did_you_mean(key, top_keys)}It has: {listing(top_keys)}.",
            )
        flat = inside
    own_names = {_without_wrappers(name): name for name in wanted}
    prefix = _best_prefix(flat, own_names)
    _notice_other_weights(flat, prefix)
    return {
        own_names.get(_without_wrappers(name), name): value
        for name, value in _under(flat, prefix).items()
    }


def _notice_other_weights(flat: _State, prefix: str) -> None:
    depth = prefix.count(".")
    others = {".".join(name.split(".")[:depth]) for name in flat if not name.startswith(prefix)}
    if weights := sorted(name for name in others if not _TRAINING_STATE.search(name)):
        context.notice(
            f"Loaded the weights under {prefix[:-1]}, not {listing(weights, 3)}. "
            "Choose others with --weights-key."
        )


def _flatten(value: Any, prefix: str = "", depth: int = 8) -> _State:
    import numpy as np
    import torch
    from torch import nn

    if isinstance(value, torch.export.ExportedProgram):
        value = value.state_dict
    elif isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.ndim:
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return {prefix[:-1]: value} if prefix else {}
    if isinstance(value, list | tuple) and not prefix:
        value = dict(enumerate(value))
    flat: _State = {}
    if isinstance(value, Mapping) and depth:
        for name, item in value.items():
            flat |= _flatten(item, f"{prefix}{name}.", depth - 1)
    return flat


def _under(flat: _State, prefix: str) -> _State:
    return {name[len(prefix) :]: value for name, value in flat.items() if name.startswith(prefix)}


def _without_wrappers(name: str) -> str:
    """Drop what `torch.compile` and DataParallel add to a key. They can wrap any submodule."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def _best_prefix(flat: _State, wanted: Collection[str]) -> str:
    """Return the key prefix, such as `state_dict.`, under which most wanted names are found."""
    hits: dict[str, int] = {}
    for name in flat:
        parts = name.split(".")
        for cut in range(len(parts)):
            if _without_wrappers(".".join(parts[cut:])) in wanted:
                prefix = "".join(f"{part}." for part in parts[:cut])
                hits[prefix] = hits.get(prefix, 0) + 1
                break
    if not hits:
        usual = (f"{key}." for key in _USUAL_KEYS)
        return next((prefix for prefix in usual if _under(flat, prefix)), "")
    best = [prefix for prefix, count in hits.items() if count == max(hits.values())]
    usual_ones = [prefix for prefix in best if prefix.partition(".")[0] in ("", *_USUAL_KEYS)]
    if len(usual_ones) == 1 or len(best) == 1:
        return (usual_ones or best)[0]
    raise InputError(
        f"The checkpoint holds several sets of weights: {listing(p[:-1] for p in best)}.",
        "Choose one with --weights-key.",
    )
