"""A list of steps as a whole: those before the network, the call of it, and those after."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from .data import Answer, Data
from .errors import BadFile, BadModel, DoesNotFit, RunnerError, brief
from .network import Network
from .step import Step
from .steps.answers import Missing
from .steps.inference import Inference
from .steps.tokens import Detokenize
from .steps.videos import DecodeVideo

Watcher = Callable[[int, Data], None]
"""Called after each step, with the step's position."""


class Pipeline:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = list(steps)
        roles = [step.role for step in self.steps]
        if roles.count("infer") != 1:
            raise BadModel(
                "The steps must call the network once, by run, sliding_window or generate."
            )
        self.call = roles.index("infer")
        self.inference = cast(Inference, self.steps[self.call])
        if self.can_prepare and (roles[0] != "decode" or roles.count("decode") > 1):
            raise BadModel("The first step, and no other, must decode the file.")
        if "answer" in roles[:-1]:
            raise BadModel("Only the last step may give the answer.")

    @property
    def missing(self) -> list[Missing]:
        """The framework's steps that the consumer must supply."""
        return [step for step in self.steps if isinstance(step, Missing)]

    @property
    def can_prepare(self) -> bool:
        return not any(isinstance(step, Missing) for step in self.steps[: self.call])

    @property
    def suffixes(self) -> tuple[str, ...]:
        return getattr(self.steps[0], "suffixes", ())

    @property
    def takes_text(self) -> bool:
        return self.steps[0].kind == "read_text"

    @property
    def gives_text(self) -> bool:
        """Whether the answer is a generated text."""
        generates = self.inference.kind == "generate"
        return generates and isinstance(self.steps[-1], Detokenize) and not self.missing

    def takes(self, path: Path) -> bool:
        return path.name.lower().endswith(self.suffixes)

    def takes_by_frames(self, path: Path) -> bool:
        """Whether the file is a video, of which a model of images answers each frame."""
        is_video = path.suffix.lower() in DecodeVideo.suffixes and not self.takes(path)
        return is_video and self.steps[0].kind == "decode_image"

    def calling(self, inference: Inference) -> Pipeline:
        """The same steps around another call of the network."""
        return Pipeline([*self.steps[: self.call], inference, *self.steps[self.call + 1 :]])

    def name_of(self, position: int) -> str:
        step = self.steps[position]
        stands_for = f", for {step.source}" if step.source else ""
        return f"step {position + 1} ({step.kind}{stands_for})"

    def __call__(self, source: Any, network: Network, watcher: Watcher | None = None) -> Answer:
        data = self.prepare(source, watcher, network)
        self.infer(data, network)
        if watcher:
            watcher(self.call, data)
        return self.finish(data, watcher)

    def prepare(
        self, source: Any, watcher: Watcher | None = None, network: Network | None = None
    ) -> Data:
        """Run the steps before the network. Given that, too large a file is refused early."""
        data = Data(source, limit=self.inference.limit_for(network) if network else None)
        for step in reversed(self.steps[1 : self.call]):
            data.limit = step.input_limit(data.limit)
        for position in range(self.call):
            self._apply(position, data, watcher)
        if isinstance(last := self.steps[-1], Detokenize):
            data.detokenizer = last.reader(data)
        return data

    def infer(self, data: Data, network: Network) -> None:
        with self.blaming(self.call):
            self.inference.infer(data, network)

    def finish(self, data: Data, watcher: Watcher | None = None) -> Answer:
        """Without a step that gives an answer, it is the network's outputs."""
        if data.spectrogram and data.spectrogram.is_long:
            data.notes = [*data.notes, "Only the sound's first window was read. Cut it up."]
        for position in range(self.call + 1, len(self.steps)):
            self._apply(position, data, watcher)
            if data.answer is not None:
                break
        answer = {"outputs": data.outputs} if data.answer is None else data.answer
        return answer | data.marks | ({"notes": data.notes} if data.notes else {})

    def _apply(self, position: int, data: Data, watcher: Watcher | None) -> None:
        with self.blaming(position), np.errstate(all="ignore"):
            self.steps[position].apply(data)
        if watcher:
            watcher(position, data)

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Codecs raise errors of every type on a damaged file."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RunnerError) and not isinstance(error, BadFile):
                raise
            reason = (
                error.strerror if isinstance(error, OSError) and error.strerror else brief(error)
            )
            if self.steps[position].role == "decode":
                fault = "is too large" if isinstance(error, DoesNotFit) else "cannot be read"
                raise BadFile(f"It {fault}: {reason}") from error
            raise BadFile(f"It fails in {self.name_of(position)}: {reason}") from error
