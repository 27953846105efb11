"""Reads `--samples`, the user's real inputs: arrays, texts, images, videos and volumes."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from onnxport._runner import data, decoder, errors, network, pipeline, texts, vocabulary
from onnxport._runner.steps import generation
from onnxport._support import context
from onnxport._support.arrays import ArrayStore, keys_for, numpy_dtype
from onnxport.building.inputs.example_file import ARRAY_SUFFIXES, DAMAGED_FILE_ERRORS, read_arrays
from onnxport.building.inputs.pixels import PIXELS_ADVICE
from onnxport.building.inputs.plan import Plan, name_of, nearest_allowed, size_of
from onnxport.building.steps import image_steps, network_for, takes_one_image
from onnxport.errors import InputError, OnnxportError, brief, listing
from onnxport.spec import Array, Axis, Feed, Input, Sizes

Contents = Iterable[Mapping[str, Array]]
_LARGEST_BATCH_BYTES = 2**26
_ROWS_PER_FILE = 3
"""A video has dozens of views and a volume hundreds of windows, and they resemble each other."""
_ANY_IMAGE = pipeline.Pipeline(vocabulary.parse([{"kind": "decode_image"}, {"kind": "run"}]))


@dataclass(frozen=True, eq=False)
class Sample:
    """One batch of real inputs, with the file that it came from."""

    label: str
    feed: Feed
    sizes: Sizes
    count: int = 1
    """The number of rows along the batch axis, without those that only fill the batch."""
    batch_axes: Sequence[int | None] = ()
    """For each input, the axis that those rows lie along, if it has one."""
    file: Path | None = None

    def rows(self) -> list[Feed]:
        if self.count == 1:
            return [self.feed]
        return [_taken(self.feed, self.batch_axes, [row]) for row in range(self.count)]

    def row_hashes(self) -> set[int]:
        # Adding 0 turns -0.0 into 0.0, whose bytes are others.
        return {hash(tuple((array + 0).tobytes() for array in row)) for row in self.rows()}


def read_samples(
    path: Path | None,
    plan: Plan,
    store: ArrayStore,
    singly: bool = False,
    steps: pipeline.Pipeline | None = None,
) -> list[Sample]:
    """Read the files one at a time into `store`. `singly` makes the smallest possible batches."""
    if path is None:
        return []
    if not path.exists():
        raise InputError(f"The samples at {path} do not exist.", "Check the path.")
    samples, skipped = [], []
    for found, contents in _walk(path, partial(_read, plan=plan, steps=steps), set()):
        name = found.relative_to(path).as_posix() if found != path else found.name
        has_texts = _holds_texts(found, steps)
        if contents is None or (has_texts and found != path and texts.is_other_table(found)):
            skipped.append(name)
            continue
        context.file_read(found)
        entries = [(name, found, contents)]
        if has_texts:
            entries = [
                (f"{name}:{line}", file, _read_raw_file(file, plan, steps, f"{found}:{line}") or [])
                for line, file in each_text_as_a_file(found, store.folder)
            ]
        for label, file, rows in entries:
            for arrays in rows:
                for sample in as_samples(label, _in_order(file, arrays, plan), plan, singly):
                    samples.append(replace(sample, feed=store.keep(sample.feed), file=file))
    if not samples:
        raise InputError(
            f"{path} holds no samples."
            + (f" The model has no steps that read {listing(skipped, 3)}." if skipped else ""),
            "Give the raw files that the model takes, .npy files, or .npz files with one array for "
            "each input.",
        )
    if skipped:
        context.notice(f"Files that are not samples were left out: {listing(skipped)}.")
    return samples


def _walk(
    path: Path, read: Callable[[Path], Contents | None], seen: set[Path]
) -> Iterator[tuple[Path, Contents | None]]:
    """Yield each file under the path with its contents, or None if it is no sample.

    A folder inside the given one is entered unless the plugin reads it as a whole.
    """
    contents = None if path.is_dir() and not seen else read(path)
    if contents is not None or not path.is_dir():
        yield path, contents
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith((".", "__MACOSX", "Thumbs.db")):
                yield from _walk(entry, read, seen)


def _read(file: Path, plan: Plan, steps: pipeline.Pipeline | None) -> Contents | None:
    try:
        if file.suffix.lower() not in ARRAY_SUFFIXES:
            reader = plan.described.read_sample
            contents = reader(file) if reader else None
            if contents is None and file.is_file():
                # The lines of a file of texts are read one by one, later.
                return (
                    []
                    if _holds_texts(file, steps)
                    else _read_raw_file(file, plan, steps, str(file))
                )
            if contents is None:
                return None
            _require_readable(file, steps)
            return list(contents)
        return [read_arrays(file)]
    except OnnxportError:
        raise
    except DAMAGED_FILE_ERRORS as error:
        raise InputError(
            f"The sample {file} cannot be read: {brief(error)}", "Save it again, or remove it."
        ) from error


def _holds_texts(file: Path, steps: pipeline.Pipeline | None) -> bool:
    return steps is not None and steps.takes_text and steps.takes(file)


def _read_raw_file(
    file: Path, plan: Plan, steps: pipeline.Pipeline | None, label: str
) -> Contents | None:
    feed = _feed_from_raw_file(file, plan, steps, label)
    return [{f"arr_{index}": array for index, array in enumerate(feed)}] if feed else None


def _in_order(file: Path, arrays: Mapping[str, Array], plan: Plan) -> list[Array]:
    if keys := keys_for(arrays, plan.names, plan.described.inputs):
        return [np.asarray(arrays[key]) for key in keys]
    raise InputError(
        f"The sample {file} does not hold the inputs {', '.join(plan.names)}.",
        f"It has {listing(arrays)}. Name each array after its input, in numpy.savez or a dict.",
    )


def as_samples(label: str, arrays: Feed, plan: Plan, singly: bool = False) -> Iterator[Sample]:
    """Add a missing batch axis, cut a stack into batches that the model takes, and cast them."""
    axes = _batch_axes(plan)
    arrays = [
        np.expand_dims(array, axis or 0) if array.ndim == len(spec.shape) - 1 else array
        for array, spec, axis in zip(arrays, plan.specs, axes, strict=True)
    ]
    # An input that is declared without a batch axis may still come as a stack.
    for index, (array, spec) in enumerate(zip(arrays, plan.specs, strict=True)):
        first = spec.shape[0] if spec.shape else None
        if axes[index] is None and isinstance(first, int) and array.shape[:1] > (first,):
            axes[index] = 0
    for batch, count in _batches(arrays, axes, plan, singly):
        feed = [_cast(label, array, spec) for array, spec in zip(batch, plan.specs, strict=True)]
        yield Sample(label, tuple(feed), _sizes(label, feed, plan), count, axes)


def _batch_axes(plan: Plan) -> list[int | None]:
    """Return each input's batch axis. If no axis is named as one, stacks lie along the first."""
    names = [[name_of(dim) or "" for dim in spec.shape] for spec in plan.specs]
    batch = next((name for shape in names for name in shape if name.startswith("batch")), None)
    if batch is None:
        return [0] * len(names)
    return [shape.index(batch) if batch in shape else None for shape in names]


def _taken(arrays: Feed, axes: Sequence[int | None], rows: Sequence[int]) -> Feed:
    """Return these rows of each input. One that has no batch axis is shared by all rows."""
    return [
        array if axis is None else array[(slice(None),) * axis + (rows,)]
        for array, axis in zip(arrays, axes, strict=True)
    ]


def _batches(
    arrays: Feed, axes: Sequence[int | None], plan: Plan, singly: bool
) -> Iterator[tuple[Feed, int]]:
    """Yield each batch, with the number of samples that it counts as."""
    batched = [(index, axis) for index, axis in enumerate(axes) if axis is not None]
    lengths = {arrays[i].shape[axis] if axis < arrays[i].ndim else 0 for i, axis in batched}
    if len(lengths) > 1 or not (rows := lengths.pop()):
        yield arrays, 1
        return
    index, axis = batched[0]
    first_axis = plan.specs[index].shape[axis] if plan.specs[index].shape else 1
    is_batch = (name_of(first_axis) or "").startswith("batch")
    if not (isinstance(first_axis, Axis) and first_axis.dynamic):
        step = size_of(first_axis)
    elif is_batch:
        row_bytes = max(sum(array.nbytes for array in arrays) // rows, 1)
        step = nearest_allowed(
            first_axis, 1 if singly else min(rows, _LARGEST_BATCH_BYTES // row_bytes)
        )
    else:
        step = rows
    for start in range(0, rows, step):
        # The last batch is filled up with rows from the start.
        picks = [row % rows for row in range(start, start + step)]
        yield _taken(arrays, axes, picks), min(step, rows - start) if is_batch else 1


def _cast(label: str, array: Array, spec: Input) -> Array:
    dtype = numpy_dtype(spec.dtype)
    if array.dtype.kind in "OSU":
        raise InputError(f"The sample {label} holds text or objects, not numbers.")
    with np.errstate(all="ignore"):
        cast = np.array(array, dtype, order="C")
    if dtype.kind in "iub" and not np.array_equal(cast, array):
        raise InputError(f"The sample {label} holds values that {spec.dtype} cannot.")
    return cast


def _sizes(label: str, arrays: list[Array], plan: Plan) -> Sizes:
    sizes: Sizes = {}
    axes, shapes = plan.axes, plan.declared_shapes()
    for array, declared in zip(arrays, shapes, strict=True):
        for dim, size in zip(declared, array.shape, strict=False):
            if isinstance(dim, str) and dim in axes:
                sizes.setdefault(dim, nearest_allowed(axes[dim], size))
    inputs = zip(plan.names, arrays, shapes, plan.shapes(sizes), strict=True)
    for name, array, declared, wanted in inputs:
        if array.shape != wanted:
            raise InputError(
                f"The sample {label} has the shape {list(array.shape)}, and {name} takes "
                f"[{', '.join(map(str, declared))}].",
                "Resize the sample, or allow its size with --dynamic.",
            )
    return sizes


def _feed_from_raw_file(
    path: Path, plan: Plan, steps: pipeline.Pipeline | None, label: str
) -> Feed | None:
    """Turn an image, a video or a volume into inputs, by the steps that the file will record.

    Returns None for a kind of file that is no sample.
    """
    is_image = _ANY_IMAGE.takes(path) and not (steps and steps.takes_text)
    if steps and steps.can_prepare and steps.takes(path):
        try:
            # An image of another size is still of use, so no limit must stop its decoding.
            takes = None if is_image else network_for(plan)
            return _fitted(_prepared_rows(path, steps, label, takes), steps, plan)
        except errors.BadFile as error:
            if not (is_image and plan.specs[0].pixels and len(plan.specs) == 1):
                raise InputError(
                    f"The sample {label} does not fit: {error}.",
                    "Remove it, or allow its size with --dynamic.",
                ) from error
            context.notice(
                f"Some samples were resized to fit, and the runner refuses them: {error}."
            )
    return _at_the_typical_size(path, plan) if is_image else None


def _require_readable(path: Path, steps: pipeline.Pipeline | None) -> None:
    """Raise if the runner's decoder refuses a sample that the plugin has read.

    The framework's decoder passes over what the runner's reports, such as a file that is cut short.
    """
    if steps and steps.can_prepare and steps.takes(path) and not steps.takes_text:
        state = data.Data(path)
        with _as_input_error(str(path)), steps.blaming(0):
            steps.steps[0].apply(state)
        _pass_on_notes(state, str(path))


def _at_the_typical_size(path: Path, plan: Plan) -> Feed:
    spec = plan.specs[0]
    if len(plan.specs) > 1 or not takes_one_image(plan):
        raise InputError(
            f"The sample {path} is an image, and the model takes more than one image.",
            "Give --samples as .npy files, or .npz files with an array for each input.",
        )
    if spec.pixels is None:
        raise InputError(f"The sample {path} is an image, which must be prepared.", PIXELS_ADVICE)
    steps = pipeline.Pipeline(vocabulary.parse(image_steps(spec)))
    return _fitted(_prepared_rows(path, steps, str(path)), steps, plan)


def _fitted(rows: Feed, steps: pipeline.Pipeline, plan: Plan) -> Feed:
    """Give the rows the dtypes and ranks of the inputs.

    Raises `BadFile` for a size out of range.
    """
    takes = network_for(plan)
    if isinstance(steps.inference, generation.Generate):
        known = decoder.first_feed(takes, *rows)
        rows = [*rows, *(known[name] for name in plan.names[len(rows) :] if name in known)]
    steps.inference.adapted(takes).require_fit(rows)
    return [
        network.cast(array if array.ndim == len(tensor.shape) else array[0], tensor)
        for array, tensor in zip(rows, takes.inputs, strict=True)
    ]


def _prepared_rows(
    path: Path, steps: pipeline.Pipeline, label: str, takes: network.Network | None = None
) -> Feed:
    with _as_input_error(label):
        state = steps.prepare(path, network=takes)
        _pass_on_notes(state, label)
        with steps.blaming(steps.call):
            return steps.inference.some_rows(state, _ROWS_PER_FILE)


def _pass_on_notes(state: data.Data, label: str) -> None:
    """Make a notice of each kind of note, for the first sample that has it."""
    run = context.current()
    for note in state.notes:
        if run and not any(_kind_of(told).endswith(_kind_of(note)) for told in run.notices):
            context.notice(f"The sample {label}, and perhaps others: {note}")


def _kind_of(note: str) -> str:
    return re.sub(r"[-\d]", "", note)


@contextmanager
def _as_input_error(label: str) -> Iterator[None]:
    try:
        yield
    except errors.BadFile as error:
        cure = "Save it again" if "cannot be read" in str(error) else "Change it"
        raise InputError(
            f"The sample {label} {str(error).removeprefix('It ')}", f"{cure}, or remove it."
        ) from error
    except errors.BadModel as error:
        raise InputError(str(error)) from error


def each_text_as_a_file(path: Path, folder: Path) -> Iterator[tuple[int, Path]]:
    """Write each text of a file into a file of its own, and yield that with its line number.

    A sample is known by its file. Each holds a JSON list of the text, or of the pair.
    """
    try:
        found = texts.texts_in(path)
    except (errors.BadFile, OSError) as error:
        raise InputError(
            f"The samples in {path} cannot be read: {error}.", "Save the file again, or remove it."
        ) from error
    own = Path(tempfile.mkdtemp(dir=folder))
    for line, text in found.items():
        (file := own / f"{line}.jsonl").write_text(json.dumps(text))
        yield line, file
