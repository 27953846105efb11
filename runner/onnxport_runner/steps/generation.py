"""The step that generates tokens, with a cache of keys and values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np

from ..data import Array, Data
from ..decoder import Decoder
from ..errors import BadFile, BadModel, DoesNotFit
from ..generating.loop import drive, started
from ..generating.rules import Rules
from ..generating.searches import Search, search_for
from ..generating.timestamps import transcribe
from ..network import Network
from ..settings import Between
from ..step import Index, adjustable, flag
from .inference import Inference, InputName, feed_of

_Share = Annotated[float, Between(0, 1)]
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_FOR_BEAMS = ("length_penalty", "early_stopping")


@dataclass(frozen=True, kw_only=True)
class Generate(Inference):
    """Calls the decoder once for each new token, and chooses that from its scores."""

    kind: ClassVar[str] = "generate"

    inputs: list[InputName] = field(default_factory=lambda: ["values"])
    """Those of the encoder, if there is one."""
    start: list[list[Index]] = field(default_factory=list)
    """With an encoder, the tokens allowed at each first position. Otherwise a prompt starts."""
    max_new_tokens: Annotated[int, Between(1, 2**24)] = field(
        metadata=adjustable("the most tokens to generate")
    )
    min_new_tokens: Index = field(default=0, metadata=adjustable("the fewest tokens to generate"))
    max_total: Index = 0
    """As `max_new_tokens`, but the prompt counts too. 0 is no limit."""
    min_total: Index = 0
    max_length: Index = 0
    """The most tokens that the decoder can hold. 0 is no limit."""
    stop: list[Index] = field(default_factory=list)
    stop_strings: list[str] = field(
        default_factory=list, metadata=adjustable("end before this text; may be repeated")
    )
    suppress: list[Index] = field(default_factory=list)
    suppress_first: list[Index] = field(default_factory=list)
    bad_words: list[list[Index]] = field(default_factory=list)
    """Runs of tokens that are never completed."""
    force_first: Index | None = None
    """It follows a start or a prompt of one token. `suppress_first` then holds for the next."""
    force_last: Index | None = None
    """It takes the last place, if the text gets that far."""
    repetition_penalty: Annotated[float, Between(0.01, 100)] = field(
        default=1.0,
        metadata=adjustable("above 1, tokens that the text already has are less likely"),
    )
    no_repeat_ngram_size: Index = field(
        default=0, metadata=adjustable("never repeat a run of so many tokens")
    )
    encoder_no_repeat_ngram_size: Index = 0
    do_sample: bool = field(
        default=False, metadata=adjustable("draw each token by its probability")
    )
    temperature: Annotated[float, Between(0, 100)] = field(
        default=1.0,
        metadata=adjustable("sample, and divide the scores by this; 0 takes the likeliest token"),
    )
    top_k: Index = field(
        default=50, metadata=adjustable("sample from so many likeliest tokens; 0 is all")
    )
    top_p: _Share = field(
        default=1.0, metadata=adjustable("sample from the likeliest tokens that hold this share")
    )
    min_p: _Share = field(
        default=0.0,
        metadata=adjustable("sample from tokens with this share of the best's probability"),
    )
    seed: Annotated[int, Between(0, 2**64)] | None = field(
        default=None, metadata=adjustable("make sampling repeatable")
    )
    num_beams: Annotated[int, Between(1, 256)] = field(
        default=1, metadata=adjustable("search with so many beams")
    )
    length_penalty: Annotated[float, Between(-16, 16)] = field(
        default=1.0, metadata=adjustable("the higher, the more beams prefer a long text")
    )
    early_stopping: bool | Literal["never"] = field(
        default=False,
        metadata=adjustable("end the search once as many texts have ended as there are beams"),
    )
    renormalizes: bool = False
    """Whether a beam's probabilities are made to sum to 1 again, after the bans and penalties."""
    timestamps: bool = field(
        default=False, metadata=adjustable("give the times of Whisper's segments")
    )
    first_timestamp: Index = 0
    """The token for the time 0, which all later times follow. 0 if the model has none."""
    latest_start: Index | None = None
    """The most that a window's first timestamp is above that token."""
    restart_after: Index = 0
    """A text that grows past this length is read anew, since its positions are then scaled."""
    not_followed: list[str] = field(default_factory=list)
    """The settings of the model's own generation that this step leaves out."""

    def adjusted(self, given: Mapping[str, Any]) -> Self:
        """Return the step with the user's settings, and with those that they imply."""
        implied: dict[str, Any] = {}
        asked = super().adjusted(given)
        samples = any(name in given for name in _FOR_SAMPLING) or given.get("do_sample", False)
        if asked.temperature == 0:
            implied["do_sample"] = False
        elif samples:
            if given.get("num_beams", 1) > 1 or given.get("do_sample") is False:
                other = "--num-beams" if given.get("do_sample", True) else "--no-do-sample"
                raise BadModel(f"Sampling does not go with {other}. Drop one.")
            implied |= {"do_sample": True, "num_beams": 1}
        elif asked.num_beams > 1:
            implied["do_sample"] = False
        for end in ("max", "min"):
            implied |= {f"{end}_total": 0} if f"{end}_new_tokens" in given else {}
        if "stop_strings" in given:
            implied["stop_strings"] = list(filter(None, asked.stop_strings))
        implied["not_followed"] = [n for n in self.not_followed if n not in {*given, *implied}]
        step = super().adjusted({**given, **implied})
        for name in _FOR_BEAMS:
            if name in given and step.num_beams == 1:
                raise BadModel(f"{flag(name)} has no effect without beams. Add --num-beams.")
        if step.timestamps and not step.first_timestamp:
            raise BadModel("This file has no timestamps. Drop the flag, or export Whisper again.")
        if step.stop_strings and step.first_timestamp:
            raise BadModel("--stop-strings has no effect on a transcript. Drop it.")
        return step

    def infer(self, data: Data, network: Network) -> None:
        self.infer_together([data], network)

    def some_rows(self, data: Data, count: int) -> list[Array]:
        """Only the prompt and its mask, since the rest depends on the file."""
        return [data.values, np.ones_like(data.values)]

    def infer_together(self, group: Sequence[Data], network: Network) -> None:
        for _ in self.progress(group, network):
            pass

    def progress(self, group: Sequence[Data], network: Network) -> Iterator[Array]:
        """Generate, and again and again yield the first text's new tokens that are settled.

        Prompts are padded on the left, and an encoder's inputs on the right.
        """
        self._require_beams_fit(network, len(group))
        for data in group:
            data.prompt = [] if self.start else data.values[0].tolist()
            data.close_calls, data.stop_strings = [], self.stop_strings
        if any(map(self.is_timed, group)):
            for data in group:
                yield from transcribe(self, data, network)
            return
        decoder, memory = Decoder(network, len(group)), group[0].memory
        if self.start:
            decoder.encode([feed_of(data, self.inputs) for data in group])
        given = list(started(decoder, self.start) if self.start else (d.values[0] for d in group))
        longest = max(map(len, given))
        searches = [
            search_for(
                Rules(self, data, len(tokens), self.room_after(len(tokens), longest)), tokens
            )
            for data, tokens in zip(group, given, strict=True)
        ]
        if memory:
            decoder = memory.take(given[0], self.restart_after) or decoder
        for _ in drive(searches, decoder, network, self.restart_after):
            yield searches[0].made
        if memory:
            memory.keep(decoder, searches[0])
        for data, search in zip(group, searches, strict=True):
            self._conclude(data, search, longest)

    def is_timed(self, data: Data) -> bool:
        """Tell whether a sound is transcribed with timestamps, as a long one always is."""
        if not (self.first_timestamp and data.spectrogram):
            return False
        return self.timestamps or data.spectrogram.is_long

    def room_after(self, given: int, padded_to: int = 0) -> int:
        """Return how many tokens may follow so many. Raises `BadFile` if none may."""
        if self.max_length and max(given, padded_to) >= self.max_length:
            raise BadFile(f"the text leaves no room for more, of {self.max_length} tokens in all")
        if self.max_total and given >= self.max_total:
            raise BadFile(
                f"the text has {given} tokens, and the model's config ends at {self.max_total} in "
                "all. Give --max-new-tokens"
            )
        ends = ((self.max_length, max(given, padded_to)), (self.max_total, given))
        return min([self.max_new_tokens, *(end - used for end, used in ends if end)])

    def _require_beams_fit(self, network: Network, texts: int) -> None:
        allowed = network.range_of(network.inputs[0].shape[0])
        if self.num_beams > 1 and not (
            allowed.allows(texts * self.num_beams) and allowed.allows(1)
        ):
            raise DoesNotFit(
                f"{self.num_beams} beams need as many rows, and the file takes a batch {allowed}. "
                "Give --num-beams 1, or export it with a free batch"
            )

    def _conclude(self, data: Data, search: Search, padded_to: int) -> None:
        is_cut, count = search.rules.is_cut(search.tokens), search.rules.count
        data.values = search.made[None]
        data.marks = data.marks | {"finish_reason": "length" if is_cut else "stop"}
        if is_cut:
            note = self._limit_note(count, is_full=padded_to + count == self.max_length)
            data.notes = [*data.notes, note]

    def _limit_note(self, count: int, is_full: bool) -> str:
        if is_full:
            cure = "Split the input" if self.start else "Shorten the prompt"
            return (
                f"The text is unfinished, since the model holds only {self.max_length} tokens in "
                f"all. {cure}."
            )
        return (
            f"The text is unfinished at the limit of {count} new tokens. "
            "Raise it with --max-new-tokens, or max_new_tokens in Python."
        )
