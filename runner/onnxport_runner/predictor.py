"""`load`, and the object that it returns."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from . import vocabulary
from .adjusting import adjusted
from .batching import Batcher
from .chat import Chat
from .data import Answer, Array, Data
from .errors import BadFile, BadModel
from .network import DEFAULT_BATCH, Network
from .parts import files_in, folder_of
from .picture import is_path
from .pipeline import Pipeline
from .preparing import prepared_in_order
from .session import CHANGED, OpenedFile, open_file
from .state import Carrier, on_first_calls
from .steps.generation import Generate
from .steps.videos import Frame, each_frame
from .stream import Stream
from .text_stream import TextStream
from .texts import is_conversation, is_message


class Predictor:
    def __init__(self, pipeline: Pipeline | None, network: Network) -> None:
        self._steps, self._whole, self._network = pipeline, network, on_first_calls(network)

    def stream(self) -> Stream:
        """Return an object that hands the file's state from call to call. Each has its own."""
        return Stream(self._steps, self._whole)

    def generate(self, source: Any) -> TextStream:
        """Return the text of a model that generates, piece by piece as it is made."""
        self._require_one(source)
        data = self._pipeline.prepare(source, network=self._network)
        return TextStream(self._pipeline, self._network, data)

    def chat(self) -> Chat:
        """Return a new conversation, which keeps its messages and the model's cache."""
        return Chat(self._pipeline, self._network)

    def adjusted(self, **settings: Any) -> Predictor:
        """Return a predictor with other settings, as `load` takes them. It shares the model."""
        return Predictor(Pipeline(adjusted(self._pipeline.steps, settings)), self._whole)

    def initial_state(self) -> dict[str, Array]:
        """The state of the first call, by input name. It serves for any batch size."""
        names = (pair.input for pair in self._whole.state)
        return dict(zip(names, Carrier(self._whole).initial(), strict=True))

    @property
    def _pipeline(self) -> Pipeline:
        if self._steps is None:
            raise BadModel(
                "The file has state, and no steps that prepare a raw file. In Python, feed it "
                "with load(FILE).stream(): run(ARRAY), or sound(PATH, rate=16000)."
            )
        return self._steps

    @cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self._pipeline.inference, self._network)

    def __call__(self, source: Any) -> Answer:
        """The answer for a path or an array. Raises `BadFile` if there is none.

        An image is an array of bytes as [height, width, RGB], and a video as [frames, height,
        width, RGB]. A volume is a nibabel image, or a list of paths with one for each channel.
        A sound is an array of samples at the model's rate. A text is a `str`, and a pair of
        texts a tuple. A conversation is a list of messages, each with its `role` and `content`.
        """
        self._require_one(source)
        return self._pipeline(source, self._network)

    def many(self, sources: Iterable[Any]) -> Iterator[Answer | BadFile]:
        """For each source in order, its answer or its error. They are run in batches."""
        if isinstance(sources, str):
            raise BadFile("many takes a list. Put the one text or path into a list.")
        if is_conversation(sources):
            raise BadFile("many takes a list of conversations. Put this one into a list.")
        for outcome in self._finished(sources):
            yield outcome if isinstance(outcome, BadFile) else outcome.answer or {}

    def frames(self, video: str | PathLike[str]) -> Iterator[Answer]:
        """For a model of images, yield the answer to each frame of a video as it is decoded.

        Each also has the number of its `frame`, from 0, and its `time` in seconds. Raises `BadFile`
        where the video is damaged.
        """
        return (data.answer or {} for data in self._finished_frames(Path(video)))

    def _finished_frames(self, video: Path) -> Iterator[Data]:
        if self._pipeline.steps[0].kind != "decode_image":
            raise BadFile("frames is for a model of images. Call this one on the whole file.")
        waiting = deque[Frame]()

        def sources() -> Iterator[Array | BadFile]:
            try:
                for frame in each_frame(video):
                    waiting.append(frame)
                    yield frame.pixels
            except BadFile as error:
                yield error  # Raised here, it would cost the frames that wait for their batch.

        for number, outcome in enumerate(self._finished(sources())):
            if isinstance(outcome, BadFile):
                raise outcome
            frame = waiting.popleft()
            answer = {"frame": number, "time": round(frame.seconds, 6), **(outcome.answer or {})}
            yield replace(outcome, answer=answer, frame_rate=frame.rate)

    @property
    def _gives_embeddings(self) -> bool:
        return self._pipeline.steps[-1].kind == "embedding"

    def _require_one(self, source: Any) -> None:
        if is_path(source) and self._pipeline.takes_by_frames(Path(source)):
            raise BadFile("This call gives one answer. Use frames(...) for each frame of a video.")
        if self._pipeline.takes_text and self._may_be_several_texts(source):
            pair = "" if self._gives_embeddings else ", or a tuple for one pair of texts"
            raise BadFile(
                f"This call gives one answer. Use many([...]) for an answer to each text{pair}."
            )

    def _may_be_several_texts(self, source: Any) -> bool:
        if isinstance(source, list | tuple) and any(map(is_message, source)):
            return False
        if isinstance(source, tuple):
            return self._gives_embeddings or len(source) > 2
        return isinstance(source, list)

    def _finished(self, sources: Iterable[Any]) -> Iterator[Data | BadFile]:
        """A source may be a `BadFile` already, which keeps its place among the answers."""
        group: list[Data] = []
        for data in prepared_in_order(self._pipeline, self._network, sources):
            if isinstance(data, BadFile):
                yield from self._answer(group)
                group = []
                yield data
                continue
            if not self._batcher.can_join(group, data):
                yield from self._answer(group)
                group = []
            group.append(data)
            if self._batcher.is_full(group):
                yield from self._answer(group)
                group = []
        yield from self._answer(group)

    def _answer(self, group: Sequence[Data]) -> Iterator[Data | BadFile]:
        has_run = self._batcher.infer_together(group)
        for data in group:
            try:
                if not has_run:
                    self._pipeline.infer(data, self._network)
                data.answer = self._pipeline.finish(data)
            except BadFile as error:
                yield error
            else:
                yield data


def load(
    path: str | PathLike[str],
    *,
    providers: Sequence[str] = (),
    threads: int = 0,
    batch: int = DEFAULT_BATCH,
    **settings: Any,
) -> Predictor:
    """Open a file or a folder that onnxport made. Raises `BadModel` if its steps cannot be run.

    `providers` are those of ONNX Runtime, such as "cuda", and the default is the CPU. `threads` of
    0 means one for each core. `batch` is the most rows in one call. `settings` take the place of
    those of the file's steps, such as `threshold` or `max_new_tokens`.
    """
    providers = [providers] if isinstance(providers, str) else providers
    *earlier, last = files_in(Path(path)).values() if folder_of(Path(path)) else [Path(path)]
    opened = open_file(last, providers, threads, batch)
    if vocabulary.METADATA_KEY not in opened.metadata:
        if not opened.network.state:
            raise BadModel(f"{path} records no steps. {_without_steps(opened)}")
        adjusted([], settings)  # Without steps, it refuses every setting.
        _warn_of_status(path, {last: opened})
        return Predictor(None, opened.network)
    entries = vocabulary.entries_of(opened.metadata[vocabulary.METADATA_KEY])
    pipeline, network = Pipeline(adjusted(vocabulary.parse(entries), settings)), opened.network
    files = {last: opened}
    if isinstance(generating := pipeline.inference, Generate):
        if generating.start and not earlier:
            raise BadModel(f"{path} needs its encoder. Name the folder that holds both.")
        if earlier:
            files[earlier[-1]] = open_file(earlier[-1], providers, threads, batch)
            network = replace(network, upstream=files[earlier[-1]].network)
        if names := ", ".join(generating.not_followed):
            warnings.warn(f"Generation does not follow the model's {names}.", stacklevel=2)
    elif earlier:
        raise BadModel(f"No steps join the parts of {path}. Name the file of one, such as {last}.")
    if not pipeline.can_prepare:
        raise BadModel(
            f"The input of {path} needs {pipeline.missing[0].name}, which no step can express. "
            "Prepare the input yourself: onnxport inspect lists the other steps."
        )
    if pipeline.inference.output >= len(opened.network.outputs):
        raise BadModel(f"The {pipeline.name_of(pipeline.call)} names an output that {path} lacks.")
    for step in pipeline.missing[:1]:
        warnings.warn(
            f"No step can express {step.name}, so the answers are the network's outputs.",
            stacklevel=2,
        )
    for sentence in filter(None, (step.warning for step in pipeline.steps)):
        warnings.warn(sentence, stacklevel=2)
    _warn_of_status(path, files)
    return Predictor(pipeline, network)


def _without_steps(opened: OpenedFile) -> str:
    """Say what to do with a file that does not tell how its inputs are prepared."""
    plain = "prepare its inputs yourself and run it in ONNX Runtime, as onnxport inspect shows."
    if opened.status is None:
        return f"It was not made by onnxport, so {plain}"
    if any(len(tensor.shape) >= 4 or 3 in tensor.shape[:1] for tensor in opened.network.inputs):
        return f"If it takes images, export it with --pixels. Otherwise {plain}"
    return f"Its plugin does not know how raw files become its inputs, so {plain}"


def _warn_of_status(path: str | PathLike[str], files: dict[Path, OpenedFile]) -> None:
    statuses = [opened.status for opened in files.values()]
    if changed := [str(file) for file, opened in files.items() if opened.status == CHANGED]:
        has = "has" if len(changed) == 1 else "each has"
        warnings.warn(
            f"{' and '.join(changed)} {has} {CHANGED}, so the record of its checks does not hold.",
            stacklevel=3,
        )
    elif status := next((s for s in statuses if s in ("rejected", "unverified")), None):
        warnings.warn(f"By its own record, {path} is {status}.", stacklevel=3)
