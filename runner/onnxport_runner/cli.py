"""`onnxport-predict`. Exit 0: all answered. Exit 1: some file was not. Exit 2: none could be."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from .adjusting import add_flags
from .data import Answer, Array, Data
from .drawing import drawn_answer
from .errors import BadFile, BadModel, RunnerError, brief
from .files import InputFile, each_text, find_files, places_for, require_nothing_lost
from .lines import json_line, printable, segment_lines, summary
from .network import DEFAULT_BATCH
from .pipeline import Pipeline
from .predictor import Predictor, load
from .progress import Progress
from .terminal import converse, print_as_it_comes, tell, tell_remarks
from .text_stream import TextStream
from .texts import DEFAULT_COLUMN, is_other_table
from .writing import VIDEO_SUFFIX, mask_suffix, write_mask, write_picture, write_video

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def console() -> None:
    # OpenCV would print its own complaints about a damaged file, beside ours.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os._exit(141)  # A normal exit would flush into the closed pipe again.


def main(words: Sequence[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    try:
        return _predict(arguments)
    except RunnerError as error:
        tell(f"Error: {error}")
    except BrokenPipeError:
        raise
    except OSError as error:
        tell(f"Error: {brief(error)}")
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "onnxport-predict", description="Run a file made by onnxport on raw files or texts."
    )
    add = parser.add_argument
    add("model", type=Path, help="the ONNX file, or the folder of a model's parts")
    add("paths", type=Path, nargs="*", metavar="path", help="a file, or a folder of them")
    add("--text", action="append", default=[], help="a text to answer; may be repeated")
    add("--text-pair", action="append", default=[], help="the second text for each --text")
    add("--text-column", default=DEFAULT_COLUMN, help="the column or key that holds the texts")
    add("--chat", action="store_true", help="hold a conversation, with a message on each line")
    add("--json", action="store_true", help="print a line of JSON for each file")
    add("--out", type=Path, help="write each mask into this folder, or the one mask to this file")
    add("--draw", type=Path, help="likewise, a picture of each input with its answer")
    add("--clobber", action="store_true", help="let those replace files that are no answers")
    add("--stack", action="store_true", help="the files are the channels of one volume, in order")
    add("--batch", type=_positive, default=DEFAULT_BATCH, help="the most rows in one call")
    add("--threads", type=_positive, default=0, help="default: one for each core")
    add("--provider", action="append", default=[], help="ONNX Runtime's provider, such as cuda")
    add("-q", "--quiet", action="store_true", help="show no progress")
    parser.set_defaults(settings=add_flags(parser))
    return parser


def _positive(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 4096):
        raise argparse.ArgumentTypeError(f"{text} is no whole number from 1 to 4096")
    return int(text)


def _predict(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        predictor = load(
            arguments.model,
            providers=arguments.provider,
            threads=arguments.threads,
            batch=arguments.batch,
            **{name: getattr(arguments, name) for name in arguments.settings},
        )
    for note in notes:
        tell(f"Note: {note.message}")
    pipeline = predictor._pipeline
    if arguments.chat:
        if arguments.paths or arguments.text or arguments.text_pair:
            raise RunnerError("--chat reads its messages from stdin. Drop the texts and files.")
        return converse(predictor.chat(), arguments.json)
    files = _files(arguments, pipeline)
    masks, pictures = _places(arguments, pipeline, files)

    progress, has_failed = Progress(len(files), arguments.quiet), False
    if pipeline.gives_text and not (arguments.json or arguments.timestamps or pictures):
        return _print_texts(predictor, files, progress)
    # A video is read frame by frame at its turn, while the other files share their batches.
    videos = {index for index, file in enumerate(files) if pipeline.takes_by_frames(file.path)}
    outcomes = predictor._finished(f.source for n, f in enumerate(files) if n not in videos)
    for index, file in enumerate(files):
        show = partial(_show, file, arguments.json, progress)
        if index in videos:
            has_failed |= not _answer_frames(predictor, file, pictures.get(index), show)
        else:
            show(
                answer := _written(next(outcomes), pipeline, masks.get(index), pictures.get(index))
            )
            has_failed |= "error" in answer
        progress.show(index + 1)
    return int(has_failed)


def _show(file: InputFile, as_json: bool, progress: Progress, answer: Answer) -> None:
    name = f"{file.path}:{answer['frame']}" if "frame" in answer else str(file.path)
    progress.clear()
    tell_remarks(name, answer)
    if as_json:
        print(json_line(str(file.path), answer), flush=True)
    elif "error" not in answer:
        for line in segment_lines(answer) if "segments" in answer else [summary(answer)]:
            print(printable(f"{name}: {line}"), flush=True)


def _answer_frames(
    predictor: Predictor, file: InputFile, drawing: Path | None, show: Callable[[Answer], None]
) -> bool:
    """Show the answer to each frame of a video, and draw them as a video. False after an error."""

    def drawn() -> Iterator[tuple[Array, float]]:
        for data in predictor._finished_frames(file.path):
            show((data.answer or {}) | ({"picture": str(drawing)} if drawing else {}))
            if drawing:
                yield np.asarray(drawn_answer(predictor._pipeline, data)), data.frame_rate

    try:
        if drawing:
            write_video(drawn(), drawing)
        else:
            list(drawn())
    except BadFile as error:
        if isinstance(error.__cause__, BrokenPipeError):
            raise error.__cause__ from None
        show({"error": str(error)})
        return False
    return True


def _print_texts(predictor: Predictor, files: Sequence[InputFile], progress: Progress) -> int:
    """Print each generated text as it comes. A chat model's only answer keeps its lines."""

    def start(source: object) -> TextStream:
        if isinstance(source, BadFile):
            raise source
        return predictor.generate(source)

    kinds, has_failed = {step.kind for step in predictor._pipeline.steps}, False
    is_bare = len(files) == 1 and "chat_template" in kinds
    for number, file in enumerate(files, 1):
        progress.clear()
        answer = print_as_it_comes(partial(start, file.source), None if is_bare else str(file.path))
        has_failed |= "error" in answer
        tell_remarks(str(file.path), answer)
        progress.show(number)
    return int(has_failed)


def _files(arguments: argparse.Namespace, pipeline: Pipeline) -> list[InputFile]:
    results = [path for path in (arguments.out, arguments.draw) if path]
    # Another model of images takes a video only by its name, since it is seldom meant.
    is_detector = pipeline.steps[-1].kind == "boxes"
    files, others = find_files(
        arguments.paths,
        lambda path: pipeline.takes(path) or (is_detector and pipeline.takes_by_frames(path)),
        results,
    )
    has_files = bool(files)
    if pipeline.takes_text:
        found = {file.path for file in files} - set(arguments.paths)
        tables = {path for path in found if is_other_table(path, arguments.text_column)}
        if len(tables) < len(files):  # Otherwise their errors say how to name the column.
            files, others = [f for f in files if f.path not in tables], [*others, *sorted(tables)]
        files = [*_given_texts(arguments), *each_text(files, arguments.text_column)]
    elif arguments.text or arguments.text_pair:
        raise RunnerError(f"The model takes no --text. It takes {', '.join(pipeline.suffixes)}.")
    if not files and pipeline.takes_text and has_files:
        raise RunnerError("The files hold no text.")
    if not files:
        takes = ", ".join((*pipeline.suffixes, *["--text"] * pipeline.takes_text))
        raise RunnerError(f"No file was found. The model takes {takes}.")
    if others:
        tell(f"Note: Left out {len(others)} of another kind, such as {others[0]}.")
    if arguments.stack:
        if pipeline.steps[0].kind != "decode_grid":
            raise RunnerError("--stack is for models that take volumes. Drop it.")
        if any(path.is_dir() for path in arguments.paths):
            raise RunnerError("--stack needs the channels in their order. Name each file.")
        return [InputFile(files[0].path, files[0].name, [file.path for file in files])]
    return files


def _given_texts(arguments: argparse.Namespace) -> list[InputFile]:
    columns = [arguments.text, *([arguments.text_pair] if arguments.text_pair else [])]
    if len(columns[-1]) != len(arguments.text):
        raise RunnerError("Give one --text-pair for each --text, or none.")
    texts = enumerate(zip(*columns, strict=True), 1)
    return [InputFile(Path(f"text {number}"), Path("text"), text=text) for number, text in texts]


def _places(
    arguments: argparse.Namespace, pipeline: Pipeline, files: Sequence[InputFile]
) -> tuple[dict[int, Path], dict[int, Path]]:
    """Where the mask and the picture of each file go, by its position."""
    gives_masks = pipeline.steps[-1].kind == "mask" and not pipeline.missing
    if arguments.out and not gives_masks:
        raise RunnerError(
            "--out writes one mask for a whole input, and this model gives none. Use --json or "
            "--draw, which also have the mask of each box."
        )
    if arguments.draw and pipeline.steps[0].kind in ("read_text", "decode_audio"):
        raise RunnerError("--draw is for models that take pictures. Drop it.")
    if gives_masks and not arguments.out:
        tell("Note: No mask is written without --out.")
    if arguments.out and (videos := [f for f in files if pipeline.takes_by_frames(f.path)]):
        raise RunnerError(f"--out takes no video, such as {videos[0].path}. Use --draw for that.")

    def suffix_of(source: Path) -> str:
        return VIDEO_SUFFIX if pipeline.takes_by_frames(source) else ".png"

    masks = places_for(files, arguments.out, mask_suffix) if arguments.out else []
    pictures = places_for(files, arguments.draw, suffix_of) if arguments.draw else []
    ends = (VIDEO_SUFFIX,) if suffix_of(files[0].path) == VIDEO_SUFFIX else _PICTURE_SUFFIXES
    if pictures and pictures[0].suffix.lower() not in ends:
        named = " or ".join(ends[:2])
        raise RunnerError(f"--draw takes a folder, or a name that ends in {named}.")
    read = [path for file in files for path in (file.path, *file.channels)]
    require_nothing_lost(read, [*masks, *pictures], arguments.clobber)
    return dict(enumerate(masks)), dict(enumerate(pictures))


def _written(
    outcome: Data | BadFile, pipeline: Pipeline, mask: Path | None, picture: Path | None
) -> Answer:
    """The answer with the paths that were written for it, or else its error."""
    if isinstance(outcome, BadFile):
        return {"error": str(outcome)}
    answer = dict(outcome.answer or {})
    try:
        if mask:
            write_mask(answer["mask"], outcome.volume, mask)
            answer["out"] = str(mask)
        if picture:
            write_picture(drawn_answer(pipeline, outcome), picture)
            answer["picture"] = str(picture)
    except Exception as error:
        if isinstance(error, BadModel):
            raise
        return {"error": brief(error)}
    return answer
