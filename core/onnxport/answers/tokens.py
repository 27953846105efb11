"""Compares the steps' token ids with the framework's, on texts where tokenizing goes wrong.

The framework's inference is stopped as soon as it looks those ids up. So no network is run, and a
text can be as long as the model's limit, whatever that is.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxport._runner import data, errors, pipeline
from onnxport._runner.steps.tokens import Tokenize
from onnxport.answers.comparison import Differs
from onnxport.spec import Array, Reference

_PAST_THE_LIMIT = 16
_WITHOUT_A_LIMIT = 2**13
_SPECIAL_TOKENS = 4
"""How many of the tokenizer's first added tokens are tried, and how many of its last."""
_ODD_TEXT = "  Ünï\u0301 \t猫🙂 ﬁ ' s\n"


def write_hard_texts(steps: pipeline.Pipeline, folder: Path) -> Iterator[tuple[str, Path]]:
    """Write long texts, and ones with special tokens or odd letters. Yield each with its label."""
    step = next((step for step in steps.steps if isinstance(step, Tokenize)), None)
    if step is None or not steps.can_prepare:
        return
    added = [token.content for _, token in sorted(step.loaded.get_added_tokens_decoder().items())]
    special = dict.fromkeys([*added[:_SPECIAL_TOKENS], *added[-_SPECIAL_TOKENS:], step.fill_token])
    long = _long_text(steps, step)
    texts = {
        "long.txt": [long],
        "special.txt": [f"a {' b'.join(special)} c"],
        "odd.txt": [_ODD_TEXT],
    }
    if step.truncates and steps.steps[-1].kind == "classify":
        texts["long-pair.jsonl"] = [long, long[len(long) // 4 :]]
    for name, text in texts.items():
        # A plugin gets every text as a file of one JSON list.
        (path := (folder / name).with_suffix(".jsonl")).write_text(json.dumps(text))
        yield f"generated {name}", path


def _long_text(steps: pipeline.Pipeline, step: Tokenize) -> str:
    """Return a text that is just too long for a step that cuts, and just fits any other."""
    count = step.max_length or _WITHOUT_A_LIMIT
    text = " ".join(map(str, range(count + _PAST_THE_LIMIT)))
    whole = data.Data(text)
    steps.steps[0].apply(whole)
    prefix, tokenizer = len(whole.text[0]) - len(text), replace(step).loaded
    encoding = tokenizer.encode(*whole.text, add_special_tokens=False)
    # A model that generates needs room for a new token.
    room = tokenizer.num_special_tokens_to_add(False) + 2
    last = count + _PAST_THE_LIMIT if step.truncates else count - room
    return text[: encoding.offsets[min(last, len(encoding)) - 1][1] - prefix]


def require_same_tokens(
    steps: pipeline.Pipeline, path: Path, infer: Callable[[Path], Reference]
) -> None:
    """Raise `Differs` if the framework's inference on the file feeds other ids than the steps.

    That inference is stopped as soon as it looks those ids up. So no network is run, and a text can
    be as long as the model's limit, whatever that is.
    """
    try:
        own = steps.prepare(path).values.ravel()
    except errors.BadFile:
        return  # A text that the runner refuses gets no wrong answer.
    try:
        with _StopAtLookup(own):
            wanted = infer(path).inputs.ravel()
    except _LookedUp:
        return
    if len(own) != len(wanted):
        raise Differs(f"They give {len(own)} tokens, and the framework {len(wanted)}")
    if (own != wanted).any():
        raise Differs(f"Their token ids are others from token {np.argmax(own != wanted) + 1} on")


class _LookedUp(BaseException):
    """Stops the framework's inference once it has looked up the expected ids.

    It is no `Exception`, so that neither a framework nor a plugin takes it for a failure.
    """


class _StopAtLookup(TorchFunctionMode):
    def __init__(self, ids: Array) -> None:
        super().__init__()
        self._ids = ids.tolist()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding and args[0].flatten().tolist() == self._ids:
            raise _LookedUp
        return func(*args, **kwargs or {})
