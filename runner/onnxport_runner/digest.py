"""A SHA-256 of what an ONNX file computes: its operators, interface and weights.

Saving the file again does not change it, and neither do metadata, doc strings, inferred shapes or
moving weights into a data file. The runner does not depend on the onnx package, which would also
copy all weights into memory, so this reads protobuf's wire format from the mapped file.
"""

from __future__ import annotations

import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_IR_VERSION, _GRAPH = 1, 7
_RAW_DATA, _EXTERNAL_DATA = 9, 13

# For each message of onnx.proto, the numbers of the fields that count. A field of which only
# a part counts names its own message, and any other is hashed as it stands.
_FIELDS: dict[str, dict[int, str | None]] = {
    "model": {_GRAPH: "graph", 8: None, 25: None},
    "graph": {1: "node", 5: "tensor", 11: "value", 12: "value", 15: None},
    "value": dict.fromkeys((1, 2)),
    "node": dict.fromkeys((1, 2, 4, 7, 8)) | {5: "attribute"},
    "attribute": dict.fromkeys((1, 2, 3, 4, 7, 8, 9, 14, 15, 20, 21, 22, 23))
    | {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": dict.fromkeys(range(1, 12)),
}

Field = tuple[int, memoryview]


def digest_of(path: Path) -> str:
    """Return the digest in hexadecimal. Raises ValueError or OSError for a damaged file."""
    return _digest(_mapped(path), "model", path.parent).hex()


def is_onnx_file(path: Path) -> bool:
    """Whether the file is one whole protobuf message with an IR version and a graph."""
    try:
        return {_IR_VERSION, _GRAPH} <= {number for number, _ in _fields(_mapped(path))}
    except ValueError:
        return False


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def _digest(message: memoryview, kind: str, folder: Path) -> bytes:
    fields, counted, digest = list(_fields(message)), _FIELDS[kind], hashlib.sha256()
    if kind == "tensor" and (entries := [v for number, v in fields if number == _EXTERNAL_DATA]):
        fields.append((_RAW_DATA, _external_data(entries, folder)))
    # Writers may order the fields as they like. The sort keeps the order within a repeated one.
    for number, value in sorted(fields, key=lambda field: field[0]):
        if number in counted:
            content = _digest(value, inner, folder) if (inner := counted[number]) else value
            digest.update(b"%d %d " % (number, len(content)))
            digest.update(content)
    return digest.digest()


def _external_data(entries: list[memoryview], folder: Path) -> memoryview:
    pairs = [dict(_fields(entry)) for entry in entries]
    place = {bytes(pair.get(1, b"")): bytes(pair.get(2, b"")).decode() for pair in pairs}
    path = (folder / place.get(b"location", "")).absolute()
    # Hubs link each file into a store, so links are followed, but a location may not climb out.
    if ".." in path.parts[len(folder.absolute().parts) :] or folder.absolute() not in path.parents:
        raise ValueError("its data lies outside its folder")
    data = _mapped(path)[int(place.get(b"offset", 0)) :]
    return data[: int(place.get(b"length", len(data)))]


def _fields(message: memoryview) -> Iterator[Field]:
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        if (wire_type := tag & 7) == _VARINT:
            position = _varint(message, start)[1]
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _varint(message, start)
            position = start + length
        elif wire_type in _FIXED_BYTES:
            position = start + _FIXED_BYTES[wire_type]
        if tag < 8 or not start <= position <= len(message):
            raise ValueError("it is no protobuf message")
        yield tag >> 3, message[start:position]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """Return the number at this position, and the position after it."""
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("it is no protobuf message")
