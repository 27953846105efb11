"""Reads a Triton config that its user has written or edited, to see whether it fits a file."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from onnxport.errors import brief

# Triton's data types, in the order of their numbers.
_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
# The few fields of Triton's ModelConfig that must agree with the file.
_SCHEMA = """
name: "triton.proto" syntax: "proto3"
message_type { name: "Reshape" field { name: "shape" number: 1 %(many)s type: TYPE_INT64 } }
message_type {
  name: "Tensor"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "data_type" number: 2 type: TYPE_ENUM type_name: "DataType" }
  field { name: "dims" number: 3 %(many)s type: TYPE_INT64 }
  field { name: "reshape" number: 4 type: TYPE_MESSAGE type_name: "Reshape" }
}
message_type {
  name: "Config"
  field { name: "platform" number: 4 type: TYPE_STRING }
  field { name: "backend" number: 5 type: TYPE_STRING }
  field { name: "default_model_filename" number: 6 type: TYPE_STRING }
  field { name: "max_batch_size" number: 1 type: TYPE_INT32 }
  field { name: "input" number: 2 %(many)s type: TYPE_MESSAGE type_name: "Tensor" }
  field { name: "output" number: 3 %(many)s type: TYPE_MESSAGE type_name: "Tensor" }
}
""" % {"many": "label: LABEL_REPEATED"}  # noqa: UP031 (the braces are protobuf's)
_SERVING_THE_FILE = {
    "platform": "onnxruntime_onnx",
    "backend": "onnxruntime",
    "default_model_filename": "model.onnx",
}
_BEFORE_A_LIST = re.compile(
    r"""(?P<literal>"(\\.|[^"\\])*"|'(\\.|[^'\\])*'|#.*)|(?<=\w)(?=\s*\[)"""
)


def misfit(edited: str, generated: str, largest_batch: int | None) -> str | None:
    """Say why the user's config does not serve the file for which `generated` was written.

    It may leave out what Triton fills in, and fix a free size. Returns None if it fits.
    """
    try:
        theirs, ours = _parse(edited), _parse(generated)
    except text_format.ParseError as error:
        return f"it cannot be read ({brief(error, 120)})"
    for field, value in _SERVING_THE_FILE.items():
        if (chosen := getattr(theirs, field)) not in ("", value):
            return f"its {field} is {chosen!r}, so Triton would serve another model"
    if theirs.max_batch_size and not ours.max_batch_size:
        return "it has a max_batch_size, and the file has no batch that Triton may choose"
    if theirs.max_batch_size > (largest_batch or theirs.max_batch_size):
        return f"its max_batch_size is above {largest_batch}, where the verified range ends"
    for side in ("input", "output"):
        wanted = {tensor.name: tensor for tensor in getattr(ours, side)}
        for tensor in getattr(theirs, side):
            if (own := wanted.get(tensor.name)) is None:
                return f"the file has no {side} {tensor.name}"
            has, takes = _shape(tensor, theirs), _shape(own, ours)
            fits = len(has) == len(takes) and all(map(_allows, takes, has))
            if tensor.data_type != own.data_type or not fits:
                return f"the file's {side} {tensor.name} has another type or shape, {takes}"
    return None


def _allows(own: int, size: int) -> bool:
    return own in (size, -1)


def _shape(tensor: Any, config: Any) -> list[int]:
    dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
    return [-1] * (config.max_batch_size > 0) + list(dims)


def _parse(text: str) -> Any:
    # The parser skips a list that it does not know only after a colon, which most people leave out.
    text = _BEFORE_A_LIST.sub(lambda match: match["literal"] or ":", text)
    return text_format.Parse(text, _config_class()(), allow_unknown_field=True)


@cache
def _config_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    data_type = schema.enum_type.add(name="DataType")
    for number, name in enumerate(_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
