"""Opens a checkpoint of any kind, and logs what was read during one call of `build_model`."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

from onnxport._support import context
from onnxport._support.files.reading import GET_IT_AGAIN, open_archive, require_real_file
from onnxport.building.weights.checkpoint_file import CheckpointFile, reading
from onnxport.errors import InputError, listing
from onnxport.options import Options

if TYPE_CHECKING:
    from torch import Tensor, nn
_Kind = Literal["safetensors", "pickle", "torchscript", "pt2"]
FindClass = Callable[[str], type | None]


@dataclass(frozen=True)
class UnloadedWeights:
    """Tensors of the model that got no value from the checkpoint."""

    tensors: Mapping[str, Tensor]
    error_for: Callable[[list[str]], InputError]
    """Makes the error from the names of those that inference reads."""
    ignored: Sequence[str] = ()
    """Those that were left out on purpose, and so need no notice."""

    def require_unused(self, unused: set[int]) -> None:
        """Raise if inference reads one of them. `unused` has the ids of those that it does not."""
        if needed := [name for name, tensor in self.tensors.items() if id(tensor) not in unused]:
            raise self.error_for(needed)

    def give_notice(self) -> None:
        if spare := [name for name in self.tensors if name not in self.ignored]:
            context.notice(f"Not loaded, and not used by inference: {listing(spare)}.")


@dataclass(frozen=True)
class CheckpointRead:
    """A checkpoint that was handed to the plugin. Its tensors may be mapped from the file."""

    file: CheckpointFile
    contents: Any


@dataclass(frozen=True)
class WeightsLoaded:
    """A module that `load_weights` filled from a known file."""

    path: Path
    module: nn.Module
    leading_values: set[tuple[object, ...]]
    """The first values of its parameters, just after the load."""


@dataclass
class WeightsLog:
    """What `read_checkpoint` and `load_weights` did during one call of `build_model`."""

    reads: list[CheckpointRead] = field(default_factory=list)
    loads: list[WeightsLoaded] = field(default_factory=list)
    unloaded: list[UnloadedWeights] = field(default_factory=list)
    bytes_read: int = 0

    def require_files_unchanged(self) -> None:
        for read in self.reads:
            read.file.require_unchanged()


_current: ContextVar[WeightsLog | None] = ContextVar("weights_log", default=None)


def leading_values(module: nn.Module) -> set[tuple[object, ...]]:
    """Return the first values of each parameter, which show at no cost that one was replaced."""
    from torch import nn, strided

    dense = (p for p in module.parameters() if not nn.parameter.is_lazy(p) and p.layout == strided)
    return {tuple(p.detach().flatten()[:4].tolist()) for p in dense if not p.is_meta}


def current_log() -> WeightsLog | None:
    """Return the log of the running `build_model`, or None outside it."""
    return _current.get()


@contextmanager
def logging_weights() -> Iterator[WeightsLog]:
    log = WeightsLog()
    token = _current.set(log)
    try:
        yield log
    finally:
        _current.reset(token)


def read_checkpoint(
    options: Options,
    path: Path | None = None,
    code: Sequence[ModuleType] = (),
    *,
    find_class: FindClass | None = None,
) -> Any:
    """Return what a checkpoint holds: a dict, a module, or a `torch.export.ExportedProgram`.

    `path` defaults to `--weights`. A pickled model may use torch's layers and those of the modules
    in `code`; anything else needs `--trust-pickle`. Most plugins want `load_weights`.

    For a framework that pickles whole models, give `find_class` in place of `code`. It gets each
    dotted name in the file, and returns the class to restore, `object` for one that the model does
    not need, or None to leave it to the core. The file cannot call those classes, replace their
    methods or add hooks. It does set their attributes, so allow no class that evaluates one.

    Reading a TorchScript or `.pt2` archive runs none of its code, and nor does taking its
    `state_dict` or passing it to `load_weights`. Its code runs, with a notice, once you use it as a
    model: when you call it, return it from `build_model`, or ask a program for its `module()`.
    Until then a TorchScript module lacks its other methods.
    """
    file, contents = read_and_record(
        path or options.weights, options.trust_pickle, code, find_class
    )
    if log := current_log():
        log.reads.append(CheckpointRead(file, contents))
    return contents


def read_and_record(
    path: Path | None,
    trusted: bool,
    code: Sequence[ModuleType] = (),
    find_class: FindClass | None = None,
) -> tuple[CheckpointFile, Any]:
    """Read a checkpoint, and add it to the record of the run."""
    if path is None:
        raise InputError(
            "No weights were given.",
            "Pass --weights FILE, or --random-weights to try the model before it is trained.",
        )
    # Mapping skips what the model does not need, such as the optimizer's state. But a mapped
    # tensor changes with its file, and only at the end of `build_model` is that checked for.
    log = current_log()
    file, contents = open_checkpoint(path, trusted, code, log is not None, find_class)
    if log:
        log.bytes_read += file.size
    record_checkpoint(file)
    return file, contents


def record_checkpoint(file: CheckpointFile) -> None:
    context.file_read(file.absolute_path)
    if run := context.current():
        run.checkpoints.append(context.Checkpoint(file.absolute_path, file.sha256))


def open_checkpoint(
    path: Path,
    trusted: bool,
    code: Sequence[ModuleType],
    may_map: bool,
    find_class: FindClass | None = None,
) -> tuple[CheckpointFile, Any]:
    kind = _kind_of(path)
    file = CheckpointFile(path)
    with reading(file):
        if kind in ("torchscript", "pt2"):
            from onnxport.building.weights.archives import open_pt2, open_torchscript

            opener = open_pt2 if kind == "pt2" else open_torchscript
            return file, opener(file, trusted, code)
        if kind == "safetensors":
            return file, _read_safetensors(file, may_map)
        return file, _read_pickle(file, trusted, code, may_map, find_class)


def _read_safetensors(file: CheckpointFile, may_map: bool) -> Any:
    import safetensors.torch

    if not (may_map and _native_code_can_open(file.path)):
        return safetensors.torch.load(file.rewound().read())
    with _opened_by_name(file):
        return safetensors.torch.load_file(file.path)


def _read_pickle(
    file: CheckpointFile,
    trusted: bool,
    code: Sequence[ModuleType],
    may_map: bool,
    find_class: FindClass | None = None,
) -> Any:
    from onnxport.building.weights import unpickle

    if not (may_map and _torch_can_map(file)):
        return unpickle.load(file.rewound(), file.path, trusted, code, find_class)
    with _opened_by_name(file):
        return unpickle.load(file.path, file.path, trusted, code, find_class)


@contextmanager
def _opened_by_name(file: CheckpointFile) -> Iterator[None]:
    try:
        yield
    finally:
        file.require_same_path()


def _native_code_can_open(path: Path) -> bool:
    """Return whether torch can open the file by its name.

    torch passes file names on as UTF-8, which is wrong under an ASCII or Latin-1 locale.
    """
    return os.fsencode(path) == str(path).encode(errors="replace")


def _torch_can_map(file: CheckpointFile) -> bool:
    # Given a name that ends in .safetensors, torch.load does not look at the contents.
    if file.path.suffix == ".safetensors" or not _native_code_can_open(file.path):
        return False
    if file.rewound().read(2) != b"PK":
        return False
    # torch would take the bytes of a compressed member for the weights.
    with zipfile.ZipFile(file.rewound()) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _kind_of(path: Path) -> _Kind:
    """Tell the kind of a checkpoint by its contents, since a file named best.pth can be any."""
    head = require_real_file(path, "a checkpoint")
    if head.startswith(b"PK"):
        return _archive_kind(path)
    if head[8:9] == b"{":
        return "safetensors"
    if head.startswith(b"\x80"):
        return "pickle"
    raise InputError(
        f"{path} is not a checkpoint.", "Give a file written by torch.save or safetensors."
    )


def _archive_kind(path: Path) -> _Kind:
    try:
        with open_archive(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as error:
        raise InputError(f"The checkpoint {path} is cut short.", GET_IT_AGAIN) from error
    # torch puts all members in one folder, except in a .pt2 file of torch 2.7 or older.
    members = {name.partition("/")[2] for name in names}
    if "archive_format" in members or "serialized_exported_program.json" in names:
        return "pt2"
    if "constants.pkl" in members:
        return "torchscript"
    if "data.pkl" in members:
        return "pickle"
    raise InputError(f"{path} is a zip archive, not a checkpoint.", "Unpack it first.")
