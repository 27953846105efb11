"""A tokenizer as inputs and steps."""

from __future__ import annotations

import copy
import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.tokenization_utils_base import LARGE_INTEGER

from onnxport import Axis, Input, InputError, notice
from onnxport_transformers.part import BATCH, Preparation
from onnxport_transformers.source import NO_PROCESSOR, Source
from onnxport_transformers.tokenizer_steps import fill_token, tokenize_step

_TYPICAL_TOKENS = 12
_POSITIONS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def prepare(source: Source, model: Any) -> Preparation:
    return with_tokenizer(load_tokenizer(source), model)


def prepare_for_entities(source: Source, model: Any) -> Preparation:
    """The pipeline drops what is past the tokenizer's own limit, so such a text is refused."""
    preparation = prepare(source, model)
    tokenize, limit = preparation.steps[-1], preparation.processor.model_max_length
    if limit < (tokenize.get("max_length") or 0):
        steps = [*preparation.steps[:-1], tokenize | {"max_length": limit}]
        return replace(preparation, steps=steps)
    return preparation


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
    # sentence-transformers gives lists, in which a tokenizer fills no gap and drops no empty text.
    is_given_lists = cut_at is not None
    if cut_at and limit and cut_at > limit and _has_position_table(encoder):
        cut_at = limit
    elif cut_at and cut_at > LARGE_INTEGER:  # That is how a tokenizer says that it has no limit.
        cut_at = limit = None
    elif cut_at and limit:
        limit = max(limit, cut_at)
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
        # Filling a gap changes how the tokenizer reads all later texts, so a copy does that.
        gap = fill_token(tokenizer)
        own = copy.deepcopy(tokenizer) if gap and gap in texts[0] else tokenizer
        cutting = {"truncation": bool(cut_at), "max_length": cut_at}
        return own(*texts, return_tensors="pt", return_attention_mask=True, **cutting)

    example = process(["a b c"])
    tokenize = tokenize_step(tokenizer, fills_gaps=not is_given_lists)
    if tokenize["kind"] != "missing":
        tokenize |= {"max_length": cut_at or limit or 0, "truncates": bool(cut_at)}
        tokenize["drops_empty_pair"] = not is_given_lists
    steps = [{"kind": "read_text"}, tokenize]
    return Preparation(tokenizer, inputs, {n: example[n] for n in inputs}, steps, _read, process)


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


def _has_position_table(model: Any) -> bool:
    """Without one, as with rotary or relative positions, a model runs past its config's limit."""
    return any(
        isinstance(table, nn.Embedding) and ("position" in name or name.endswith("wpe"))
        for name, table in model.named_modules()
    )


def _read(path: Path) -> list[str]:
    return json.loads(path.read_bytes())
