"""Refuses a checkpoint that has weights for which the model has no place.

That is the rule of `onnxport.load_weights`. transformers only logs such weights, since it loads one
checkpoint for many tasks. So those are allowed that a stock class of the same config has for
pretraining or for another task.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers

from onnxport import InputError

if TYPE_CHECKING:
    from onnxport_transformers.source import Source

_UNUSED = re.compile(
    r"""(^|\.)(
        # Earlier releases saved these buffers, which follow from the config.
        position_ids | token_type_ids | inv_freq | relative_position_index | causal_mask
        | (attn|attention|crossattention)\.(masked_)?bias | embed_positions\.(_float_tensor|weights)
        # Only training reads these.
        | num_batches_tracked | masked_spec_embed | mask_token
    )$""",
    re.VERBOSE,
)
_BODY_AND_PRETRAINING = (
    "",
    "ForPreTraining",
    "ForMaskedLM",
    "ForMaskedImageModeling",
    "ForCausalLM",
)


def require_none_left_over(source: Source, model: Any, unexpected: Iterable[str]) -> None:
    patterns, own = source.options.ignore_weights, _places(model)
    left = [
        key
        for key in sorted(unexpected)
        if not _UNUSED.search(key) and not any(fnmatchcase(key, pattern) for pattern in patterns)
    ]
    for other in _related_models(source) if left else ():
        places = _places(other)
        left = [
            key for key in left if _first_unknown(_in_body(key, model, other), own) not in places
        ]
        if not left:
            return
    if left:
        raise _error(source, model, left, own)


def _related_models(source: Source) -> Iterator[Any]:
    """Build the class that was saved and those for pretraining, without memory for weights."""
    trust = {"trust_remote_code": source.options.trust_remote_code}
    saved = (getattr(transformers, name, None) for name in source.config.architectures or ())
    automatic = (getattr(transformers, f"AutoModel{kind}") for kind in _BODY_AND_PRETRAINING)
    builders: list[Callable[[Any], Any]] = list(filter(None, saved))
    builders += [partial(auto.from_config, **trust) for auto in automatic]
    for build in builders:
        try:
            with torch.device("meta"):
                model = build(copy.deepcopy(source.config))
        except Exception:  # This type of model has no such class, or none with this config.
            continue
        yield model


def _places(model: Any) -> set[str]:
    """Return the name of each tensor and of each module that holds one."""
    keys = (_in_body(key, model) for key in model.state_dict())
    return {prefix for key in keys for prefix in _prefixes(key)}


def _in_body(key: str, *models: Any) -> str:
    """Drop the prefix, such as `bert.`, that the body's keys have in a model with a head."""
    first, _, rest = key.partition(".")
    return rest if rest and any(first == model.base_model_prefix for model in models) else key


def _prefixes(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _first_unknown(key: str, places: set[str]) -> str:
    """Return the outermost module of the key that is not among `places`, as `encoder.layer.2`."""
    return next((prefix for prefix in _prefixes(key) if prefix not in places), "")


def _error(source: Source, model: Any, left: list[str], own: set[str]) -> InputError:
    def pattern(key: str) -> str:
        inner = _in_body(key, model)
        module = key.removesuffix(inner) + (_first_unknown(inner, own) or inner)
        return f"'{key}'" if module == key else f"'{module}.*'"

    some = ", ".join(left[:4]) + (", ..." if len(left) > 4 else "")
    return InputError(
        f"The weights of {source.name} do not fit its config. A {type(model).__name__} has no "
        f"place for {len(left)}: {some}",
        "Check config.json, or export the class that they were trained in with --plugin generic.\n"
        "If only training used those, pass --ignore-weights "
        + " ".join(list(dict.fromkeys(map(pattern, left)))[:12]),
    )
