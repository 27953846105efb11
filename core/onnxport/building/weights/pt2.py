"""Reads the weights of a `.pt2` archive without its program.

`torch.export.load` also evaluates the program's size expressions, which are Python source, so it
must not be used where only the weights are wanted.
"""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from typing import IO, Any

import torch

from onnxport.building.weights.file import CheckpointFile
from onnxport.building.weights.unpickle import TRUST
from onnxport.errors import InputError

Unpickle = Callable[[IO[bytes]], Any]

_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"], 1)),
    **dict(enumerate(["float64", "complex32", "complex64", "complex128", "bool", "bfloat16"], 8)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}
"""By their numbers in the archive format."""
_MEMBERS_THAT_RUN_CODE = {
    "opaque_obj_": "a pickled Python object",
    "custom_obj_": "a pickled C++ object",
    "data/aotinductor/": "a compiled library",
}


def read_state_dict(file: CheckpointFile, unpickle: Unpickle) -> dict[str, torch.Tensor]:
    """Read the weights of a `.pt2` archive without its program.

    `torch.export.load` also evaluates the program's size expressions, which are Python source, so
    it must not be used where only the weights are wanted.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        names = archive.namelist()
        folder = f"{names[0].partition('/')[0]}/data/weights/"
        # Up to torch 2.8 the weights are one pickle. Later, a JSON file lists raw tensors.
        for name in ("serialized_state_dict.pt", f"{folder}model.pt"):
            if name in names:
                pickled = archive.read(name)
                return unpickle(io.BytesIO(pickled)) if pickled else {}
        if (index := f"{folder}model_weights_config.json") not in names:
            raise InputError(
                f"{file.path} is a .pt2 archive without the weights of an exported program.",
                "Give a file written by torch.export.save, or the model's state_dict().",
            )
        entries = json.loads(archive.read(index))["config"]
        members = {entry["path_name"] for entry in entries.values()}
        data = {member: bytearray(archive.read(folder + member)) for member in members}
    return {
        name: _tensor(entry, data[entry["path_name"]], unpickle) for name, entry in entries.items()
    }


def _tensor(entry: dict[str, Any], data: bytearray, unpickle: Unpickle) -> torch.Tensor:
    if entry["use_pickle"]:
        return unpickle(io.BytesIO(data))
    layout = entry["tensor_meta"]
    dtype = getattr(torch, _DTYPES[layout["dtype"]])
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    tensor = flat.as_strided(
        [size["as_int"] for size in layout["sizes"]],
        [stride["as_int"] for stride in layout["strides"]],
        layout["storage_offset"]["as_int"],
    )
    return torch.nn.Parameter(tensor, layout["requires_grad"]) if entry["is_param"] else tensor


def refuse_unguarded_members(file: CheckpointFile) -> None:
    """Raise if a `.pt2` archive holds pickled objects or a compiled library.

    torch loads these members without `torch.load`, so the guard on pickles cannot see them.
    """
    with zipfile.ZipFile(file.rewound()) as archive:
        names = [name.lower().replace("\\", "/") for name in archive.namelist()]
    for marker, what in _MEMBERS_THAT_RUN_CODE.items():
        if any(marker in name.partition("/")[2] for name in names):
            raise InputError(f"{file.path} holds {what}, and loading that could run code.", TRUST)
