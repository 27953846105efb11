"""Errors about one operator, with the module and the line that use it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import onnx

from onnxport.building.model.location import Location, is_user_code
from onnxport.errors import ExportError, InputError, did_you_mean
from onnxport.exporting.protocol import UnsupportedOperator
from onnxport.graph import store


def unsupported_operator(error: UnsupportedOperator, places: Mapping[str, Location]) -> ExportError:
    """`places` has the first place at which the model uses each operator."""
    names = (error.operator, error.operator.strip("_"), error.operator.removeprefix("linalg_"))
    location = next((places[name] for name in names if name in places), None)
    later = f" It needs opset {error.first_opset}." if error.first_opset else ""
    return ExportError(
        f"The operator {error.operator} cannot be exported.{later}"
        + (f"\n{location}" if location else ""),
        "Compute it with other operators, in the model or in a plugin's patch_for_export.",
    )


def require_known(forbidden: Collection[str]) -> None:
    known = {schema.name for schema in onnx.defs.get_all_schemas()}
    for name in forbidden:
        if name not in known:
            raise InputError(
                f"--forbid-op {name} is not an ONNX operator.", did_you_mean(name.title(), known)
            )


def forbidden_operator(
    model: onnx.ModelProto, forbidden: Collection[str], sources: dict[str, str]
) -> ExportError | None:
    """`sources` maps the name of a node to the stack that made it."""
    for node in store.nodes(model):
        if node.op_type in forbidden:
            location = _location(sources.get(node.name, ""), node.name)
            return ExportError(
                f"The graph needs the operator {node.op_type}, which is forbidden "
                f"(node {node.name or 'without a name'})." + (f"\n{location}" if location else ""),
                "Compute it with other operators, or try another --opset.",
            )
    return None


def _location(stack: str, node_name: str) -> Location | None:
    # TorchScript lists the innermost frame first, and dynamo lists it last.
    frames = re.findall(r"^(.+?)\((\d+)\): ", stack, re.MULTILINE)
    frames = frames or re.findall(r'File "(.+?)", line (\d+)', stack)[::-1]
    module = ".".join(node_name.split("/")[2:-1])
    return next(
        (Location(f, int(line), module=module) for f, line in frames if is_user_code(f)), None
    )
