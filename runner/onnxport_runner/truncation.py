"""Brings a text within a model's limit of tokens, without tokenizing all of a long one.

Tokenizing takes over a second and 100 MB for each megabyte, so only one end of a long text is read.
The tokens are those that the tokenizers library keeps of the whole text. Its own truncation is not
used, since for a pair it builds every combination of the pieces that it cuts off.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .data import Array
from .errors import BadFile

_MOST_CHARACTERS = 2**18
"""The longest text that is tokenized as a whole, unless the model takes very many tokens."""
_CHARACTERS_PER_TOKEN = 16
_MOST_WITHOUT_A_LIMIT = 2**20
_MARGIN = 256
"""Tokens between the last that is kept and the cut. One word of WordPiece has up to 100."""
_CUTS = 16
"""The length of SentencePiece's longest tokens, so one of so many cuts lies between two."""
_SPECIAL = -1


@dataclass(frozen=True)
class Tokens:
    """Each array has an entry for each token."""

    ids: Array
    type_ids: Array
    special_tokens_mask: Array
    sequence_ids: Array
    """Which text of a pair a token is from, or -1 for one that the tokenizer has added."""
    offsets: Array
    """Where a token starts and ends in its text."""
    is_cut: bool = False


@dataclass(frozen=True)
class Truncation:
    tokenizer: Any
    """Its own truncation is switched off."""
    max_length: int
    """0 is no limit."""
    keeps_start: bool

    def whole(self, texts: Sequence[str]) -> Tokens:
        """Return all the tokens of a text or a pair. Raise `BadFile` if they are too many."""
        for text in texts:
            if not self.max_length:
                require_few_characters(text)
            elif self._has_more(text, self.max_length):
                raise BadFile(
                    f"the text has {len(text):,} characters, which is more than the "
                    f"{self.max_length} tokens that the model takes"
                )
        tokens = Tokens(*self._columns(texts))
        if len(tokens.ids) > self.max_length > 0:
            raise BadFile(
                f"the text has {len(tokens.ids)} tokens, and the model takes {self.max_length}"
            )
        return tokens

    def cut(self, texts: Sequence[str]) -> Tokens:
        """Return the tokens that fit. Of a pair, the longer text is cut first."""
        return self._cut(texts, self._shares)

    def cut_first(self, pair: Sequence[str]) -> Tokens:
        """Return the tokens that fit, with all those of the second text."""
        return self._cut(pair, self._beside_the_second)

    def _cut(
        self, texts: Sequence[str], share_out: Callable[[int, list[int], Sequence[str]], list[int]]
    ) -> Tokens:
        ends = [next(filter(self._settles, self._ends(t, self.max_length)), t) for t in texts]
        *_, sequence_ids, offsets = columns = self._columns(ends)
        places = [np.flatnonzero(sequence_ids == index) for index in range(len(texts))]
        is_kept = sequence_ids == _SPECIAL
        if (room := self.max_length - int(is_kept.sum())) < 1:
            raise BadFile(f"a limit of {self.max_length} tokens leaves no room for the text")
        shares = share_out(room, [len(own) for own in places], texts)
        for text, end, own, share in zip(texts, ends, places, shares, strict=True):
            is_kept[self._end(own, share)] = True
            offsets[own] += 0 if self.keeps_start else len(text) - len(end)
        ids, type_ids, special, sequence_ids, offsets = (column[is_kept] for column in columns)
        return Tokens(ids, type_ids, special, sequence_ids, offsets, is_cut=not is_kept.all())

    def _shares(self, room: int, counts: list[int], texts: Sequence[str]) -> list[int]:
        """Return the most tokens that each text may keep."""
        if len(counts) == 1:
            return [room]
        shares = [max(room // 2, room - other) for other in reversed(counts)]
        if room % 2 and min(counts) > room // 2:
            shares[self._longer(texts)] += 1
        return shares

    def _beside_the_second(self, room: int, counts: list[int], pair: Sequence[str]) -> list[int]:
        if counts[1] >= room:
            raise BadFile(
                f"{pair[1][:40]!r} and so on leaves no room for the text among the "
                f"{self.max_length} tokens that the model takes, so shorten it"
            )
        return [room - counts[1], counts[1]]

    def _longer(self, pair: Sequence[str]) -> int:
        """Return the index of the text with more tokens, or of the second if they are equal."""
        small = int(len(pair[1]) < len(pair[0]))
        if len(pair[small]) > (most := _most_characters(self.max_length)):
            raise BadFile(f"both texts have more than {most:,} characters, so shorten one")
        count, large = len(self._encoded(pair[small])), 1 - small
        if self._has_more(pair[large], count):
            return large
        return large if (len(self._encoded(pair[large])), large) > (count, small) else small

    def _has_more(self, text: str, count: int) -> bool:
        """Tell whether an end of the text alone has clearly more than `count` tokens."""
        return any(len(self._encoded(end)) > count + _MARGIN for end in self._ends(text, count))

    def _settles(self, end: str) -> bool:
        """Tell whether the tokens that would be kept of this end are those of the whole text."""
        encoding, count = self._encoded(end), self.max_length
        if len(encoding) <= count + _MARGIN:
            return False
        # A special token beyond the cut may swallow a run of whitespace, however long that is.
        beyond = self._end(encoding.offsets, count + _MARGIN // 2)
        beyond = beyond[count:] if self.keeps_start else beyond[:-count]
        if end[beyond[0][0] : beyond[-1][1]].strip() == "":
            return False
        # In a run such as "aaaa" or "1234", the tokens at one end may depend on its whole length.
        kept = self._end(encoding.ids, count)
        others = (self._encoded(self._end(end, len(end) - n)).ids for n in range(1, _CUTS))
        return all(self._end(ids, count) == kept for ids in others)

    def _ends(self, text: str, count: int) -> Iterator[str]:
        """Yield ever longer ends, until the whole text costs no more. Raise if it never does."""
        size, most = 2 * (count + _MARGIN), _most_characters(count)
        while size <= most // 2 and len(text) > min(most, _CUTS * size):
            yield self._end(text, size)
            size *= 2
        if len(text) > most:
            raise BadFile(
                f"the text has {len(text):,} characters, and its tokens cannot be told from the "
                f"{'first' if self.keeps_start else 'last'} {size // 2:,}, so shorten it or its "
                "long runs of whitespace or of one character"
            )

    def _end(self, whole: Any, size: int) -> Any:
        return whole[:size] if self.keeps_start else whole[max(len(whole) - size, 0) :]

    def _encoded(self, text: str) -> Any:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _columns(self, texts: Sequence[str]) -> tuple[Array, Array, Array, Array, Array]:
        """Return the arrays of `Tokens`, in their order."""
        encoding = self.tokenizer.encode(*texts)
        return (
            np.array(encoding.ids, np.int64),
            np.array(encoding.type_ids, np.int64),
            np.array(encoding.special_tokens_mask, bool),
            np.array([_SPECIAL if n is None else n for n in encoding.sequence_ids], np.int64),
            np.array(encoding.offsets, np.int64).reshape(-1, 2),
        )


def require_few_characters(text: str, name: str = "text") -> None:
    """Raise `BadFile` if a text is too long to be tokenized as a whole."""
    if len(text) > _MOST_WITHOUT_A_LIMIT:
        raise BadFile(
            f"the {name} has {len(text):,} characters, and the limit is {_MOST_WITHOUT_A_LIMIT:,}"
        )


def _most_characters(tokens: int) -> int:
    return max(_MOST_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)
