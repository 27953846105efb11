"""A tokenizer as the steps `tokenize` and `detokenize`, or as missing ones.

Only the tokenizer's Rust backend travels with the file. Whatever its Python class does besides must
be followed by a setting of the step, so a class with any other logic becomes a missing step.
"""

from __future__ import annotations

import copy
import inspect
import json
from typing import Any

import transformers
from transformers.models.code_llama.tokenization_code_llama import CodeLlamaTokenizer
from transformers.models.whisper.tokenization_whisper import WhisperTokenizer

from onnxport_transformers.part import Step

# The methods that take no part in encoding one text or pair, or in decoding.
_UNINVOLVED = {
    *("__init__", "_post_init", "__getstate__", "__setstate__", "update_post_processor"),
    *("save_pretrained", "save_vocabulary", "pad", "_pad", "get_special_tokens_mask", "tokenize"),
    *("get_vocab", "_convert_id_to_token", "convert_tokens_to_string", "num_special_tokens_to_add"),
    *("from_pretrained", "_from_pretrained", "apply_chat_template", "get_chat_template"),
}
_ENCODING = {"__call__", "encode", "encode_batch", "_encode_plus", "_convert_encoding"}
_DECODING = {"decode", "batch_decode", "_decode", "clean_up_tokenization"}
# Overrides in transformers that a setting follows, or that act only on an argument of their own.
_FOLLOWED = {
    "CodeLlamaTokenizer._encode_plus",
    "WhisperTokenizer.decode",
    "WhisperTokenizer._decode",
    "CodeGenTokenizer.decode",
    "SeamlessM4TTokenizer.__call__",
}
_FOLLOWED_WITHOUT_A_TASK = {
    f"{name}Tokenizer.{method}"
    for name in ("Luke", "MLuke")
    for method in ("__call__", "_encode_plus")
}
_LOOSE_TEXT = "it ' s a . b , is n't it ? I 'm here ! they 've , we 're"
_TRIED_TOKENS = 500


def tokenize_step(tokenizer: Any, fills_gaps: bool) -> Step:
    """Return the tokenizer's step. Call it first, since some set a language's tokens only then."""
    step = _step("tokenize", tokenizer, unrelated=_DECODING)
    if step["kind"] == "missing":
        return step
    step |= {
        "cut_from": tokenizer.truncation_side,
        "splits_special": tokenizer.split_special_tokens,
    }
    if fills_gaps and fill_token(tokenizer):
        filling = copy.deepcopy(tokenizer)
        filling.set_infilling_processor(reset=False)
        described = json.loads(filling.backend_tokenizer.to_str())
        changes = {key: described[key] for key in ("normalizer", "post_processor")}
        step |= {"fill_token": fill_token(tokenizer), "fill_changes": json.dumps(changes)}
    return step


def fill_token(tokenizer: Any) -> str:
    """Return the mark of a gap in a text, if the tokenizer knows one."""
    return (tokenizer.fill_token or "") if isinstance(tokenizer, CodeLlamaTokenizer) else ""


def detokenize_step(tokenizer: Any) -> Step:
    step = _step("detokenize", tokenizer, unrelated=_ENCODING)
    if step["kind"] == "missing":
        return step
    backend = tokenizer.backend_tokenizer
    tidies = bool(tokenizer.clean_up_tokenization_spaces) and (
        type(backend.model).__name__ != "BPE"
        or tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    )
    drops_timestamps = isinstance(tokenizer, WhisperTokenizer)
    # A few generated tokens would hardly show a wrong setting, so all kinds of token are tried.
    tokens = backend.encode(_LOOSE_TEXT).ids + list(tokenizer.added_tokens_decoder)
    tokens += range(0, len(tokenizer), len(tokenizer) // _TRIED_TOKENS + 1)
    text = backend.decode(tokens)
    text = tokenizer.clean_up_tokenization(text) if tidies else text
    text = tokenizer.timestamp_pat.sub("", text) if drops_timestamps else text
    if text != tokenizer.decode(tokens, skip_special_tokens=True):
        return {"kind": "missing", "name": f"{type(tokenizer).__name__}.decode"}
    return step | {"tidies": tidies, "drops_timestamps": drops_timestamps}


def _step(kind: str, tokenizer: Any, unrelated: set[str]) -> Step:
    name = type(tokenizer).__name__
    try:
        described = tokenizer.backend_tokenizer.to_str()
    except Exception:  # It has no backend, or one with a piece that is written in Python.
        return {"kind": "missing", "name": name}
    if methods := sorted(_own_logic(tokenizer) - unrelated):
        return {"kind": "missing", "name": f"{name}.{methods[0]}"}
    return {"kind": kind, "source": name, "tokenizer": described}


def _own_logic(tokenizer: Any) -> set[str]:
    """Return the names of the methods that the tokenizer overrides, and that no step follows."""
    base, backend = transformers.TokenizersBackend, tokenizer.backend_tokenizer
    followed = _FOLLOWED | (set() if getattr(tokenizer, "task", None) else _FOLLOWED_WITHOUT_A_TASK)
    # A constructor may also put a function in place of a method.
    names = {name for name in {*vars(tokenizer), *vars(backend)} if name in _ENCODING | _DECODING}
    for owner in set(type(tokenizer).__mro__) - set(base.__mro__):
        is_stock = owner.__module__.startswith("transformers.")
        names |= {
            name
            for name in vars(owner)
            if inspect.isroutine(getattr(base, name, None))
            and not (is_stock and f"{owner.__name__}.{name}" in followed)
        }
    return names - _UNINVOLVED
