"""A tokenizer as inputs and steps."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from onnxport import Axis, Input, InputError, notice
from onnxport_transformers.part import BATCH, Preparation, Step
from onnxport_transformers.source import NO_PROCESSOR, Source

_TYPICAL_TOKENS = 12
_POSITIONS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def prepare(source: Source, model: Any) -> Preparation:
    return with_tokenizer(load_tokenizer(source), model)


def load_tokenizer(source: Source) -> Any:
    tokenizer = source.processor("tokenizer", transformers.AutoTokenizer)
    require_vocabulary(tokenizer, source)
    return tokenizer


def require_vocabulary(tokenizer: Any, source: Source) -> None:
    """Where the files are missing, transformers makes one of little more than special tokens."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise InputError(f"{source.name} has no tokenizer.", NO_PROCESSOR)


def with_tokenizer(tokenizer: Any, model: Any, cut_at: int | None = None) -> Preparation:
    """A text of more tokens than `cut_at` is cut. Without that, one past the limit is refused."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else model
    limit = position_limit(encoder)
    cut_at = cut_at and min(cut_at, limit or cut_at)
    shape = (BATCH, Axis("tokens", min(_TYPICAL_TOKENS, limit or _TYPICAL_TOKENS), max=limit))
    inputs = {
        "input_ids": Input(shape, "int64", range=(0, vocabulary_size(encoder) - 1)),
        "attention_mask": Input(shape, "int64", padding_mask=True),
    }
    if (known := vocabulary_size(encoder)) < len(tokenizer):
        notice(f"The model fails on the tokenizer's ids from {known} up, which it has no row for.")
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
    if takes_types and "token_type_ids" in tokenizer.model_input_names:
        types = getattr(model.config, "type_vocab_size", 2)
        inputs["token_type_ids"] = Input(shape, "int64", range=(0, max(types - 1, 0)))

    def process(texts: list[str]) -> Any:
        cutting = {"truncation": bool(cut_at), "max_length": cut_at}
        return tokenizer(*texts, return_tensors="pt", return_attention_mask=True, **cutting)

    tokenize = tokenizer_step("tokenize", tokenizer)
    if tokenize["kind"] != "missing":
        tokenize |= {"max_length": cut_at or limit or 0, "truncates": bool(cut_at)}
        tokenize["cut_from"] = tokenizer.truncation_side
        tokenize["splits_special"] = tokenizer.split_special_tokens
        # A tokenizer does that with one pair, but not with a list, as sentence-transformers gives.
        tokenize["drops_empty_pair"] = not cut_at
    example = process(["a b c"])
    steps = [{"kind": "read_text"}, tokenize]
    return Preparation(tokenizer, inputs, {n: example[n] for n in inputs}, steps, _read, process)


def tokenizer_step(kind: str, tokenizer: Any) -> Step:
    """A tokenizer that is written in Python cannot travel with the file."""
    name = type(tokenizer).__name__
    try:
        return {"kind": kind, "source": name, "tokenizer": tokenizer.backend_tokenizer.to_str()}
    except Exception:
        return {"kind": "missing", "name": name}


def vocabulary_size(model: Any) -> int:
    return getattr(model.get_input_embeddings(), "num_embeddings", 0) or model.config.vocab_size


def position_limit(model: Any) -> int | None:
    """None for a model of relative positions, which says of no limit."""
    config = model.config.get_text_config()
    count = next(filter(None, (getattr(config, name, None) for name in _POSITIONS)), 0)
    for name, table in model.named_modules():
        is_positions = isinstance(table, nn.Embedding) and "position" in name
        if is_positions and table.num_embeddings == count and table.padding_idx:
            # RoBERTa and its kin count positions from behind the padding's index.
            return count - table.padding_idx - 1
    return count if count > 0 else None


def _read(path: Path) -> list[str]:
    return json.loads(path.read_bytes())
