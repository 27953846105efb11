"""Keeps a message that spells a control token, such as <|im_end|>, from acting as that token.

Otherwise any text could end its own turn and go on as the system. Each such spelling is put between
two marks before the template sees it, and what is marked is later tokenized as plain words.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .errors import BadFile

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode keeps these for a program's own use."""
_MARK = re.compile(f"[{_OPEN}{_CLOSE}]")
_LEAD = "\n"


def marked(value: Any, control_tokens: Sequence[str]) -> Any:
    """Return a JSON value with the control tokens in all its texts marked."""
    names = sorted(filter(None, control_tokens), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, names)))

    def mark(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: mark(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(mark, item))
        if not isinstance(item, str):
            return item
        plain = _MARK.sub("", item)
        return pattern.sub(lambda found: _OPEN + found[0] + _CLOSE, plain) if names else plain

    return mark(value)


def encode_marked(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of what a template wrote. The tokenizer adds no tokens of its own."""

    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False).ids

    def spell(piece: str) -> list[int]:
        """Run the tokenizer's stages without the first, which finds the added tokens."""
        normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
        piece = normalizer.normalize_str(piece) if normalizer else piece
        words = [word for word, _ in splitter.pre_tokenize_str(piece)] if splitter else [piece]
        return [token.id for word in words for token in tokenizer.model.tokenize(word)]

    first, *pieces = _MARK.split(text)
    marks, ids, lead = [*_MARK.findall(text), ""], encode(first), encode(_LEAD)
    for index, piece in enumerate(pieces):
        # A template that cuts a message up may leave a mark without its partner.
        is_marked = marks[index : index + 2] == [_OPEN, _CLOSE]
        method = spell if is_marked else encode
        # Some tokenizers put a space before a text, and this piece is not the start of one.
        own = method(_LEAD + piece)
        own = own[len(lead) :] if own[: len(lead)] == lead else method(piece)
        if is_marked and tokenizer.token_to_id(piece) in own:
            raise BadFile(f"the model can read {piece} only as a control token. Remove it")
        ids += own
    return ids
