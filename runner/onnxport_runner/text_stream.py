"""`TextStream`, which gives a generated text piece by piece, as it is made."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Self

from .data import Answer, Array, Data
from .errors import BadModel
from .network import Network
from .pipeline import Pipeline
from .steps.generation import Generate

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class TextStream:
    """An iterator over the pieces of a generated text. Together they are the answer's `text`."""

    def __init__(
        self,
        pipeline: Pipeline,
        network: Network,
        data: Data,
        when_done: Callable[[Answer], None] | None = None,
    ) -> None:
        if not (isinstance(pipeline.inference, Generate) and pipeline.gives_text):
            raise BadModel("This model generates no text. Call it for its answer.")
        self._pipeline, self._data, self._when_done = pipeline, data, when_done
        self._answer: Answer | None = None
        self._pieces = self._run(pipeline.inference.progress([data], network))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def answer(self) -> Answer:
        """Generate what is left, and return the whole answer, with its `finish_reason`."""
        for _ in self:
            pass
        if self._answer is None:
            raise BadModel("This text broke off, and has no answer. Generate it again.")
        return self._answer

    def _run(self, progress: Iterator[Array]) -> Iterator[str]:
        text, sent = _GrowingText(self._data), 0
        while True:
            with self._pipeline.blaming(self._pipeline.call):
                if (tokens := next(progress, None)) is None:
                    break
                piece = text.settled(tokens)[sent:]
            if piece:
                sent += len(piece)
                yield piece
        self._answer = self._pipeline.finish(self._data)
        if self._when_done:
            self._when_done(self._answer)
        if rest := self._answer["text"][sent:]:
            yield rest


class _GrowingText:
    """Decodes only the newest tokens, behind a few earlier ones that decide on their spaces."""

    def __init__(self, data: Data) -> None:
        self._data, self._step = data, data.detokenizer.step
        self._tokenizer = data.detokenizer.tokenizer
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}
        self._context: list[int] = []
        self._read, self._text = 0, ""
        self._before: str | None = None

    def settled(self, tokens: Array) -> str:
        """Return the start of the text that no later token can change."""
        if self._before is None:
            self._context = self._data.prompt
            self._text = self._tokenizer.decode(self._context)
            self._before = self._step.cleaned(self._text)
        if (new := tokens[self._read :].tolist()) and not self._may_be_in_a_run_of_bytes(new[-1]):
            old, whole = map(self._tokenizer.decode, (self._context, self._context + new))
            if len(whole) > len(old) and not whole.endswith("\ufffd"):
                self._text += whole[len(old) :]
                self._context, self._read = new, len(tokens)
        return self._step.settled(self._text, len(self._before), self._data.stop_strings)

    def _may_be_in_a_run_of_bytes(self, token: int) -> bool:
        """Tell whether the token is a byte, or is skipped and so does not end a run of bytes.

        Such a run is decoded as a whole, and one bad byte at its end replaces all of it.
        """
        name = self._tokenizer.id_to_token(token)
        return name is None or token in self._special or bool(_BYTE_TOKEN.fullmatch(name))
