"""Errors about one operator, with the module and the line that use it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx

from onnxport.building.model.location import Location, is_own_code, is_user_code
from onnxport.errors import ExportError, InputError, Suggestion, did_you_mean
from onnxport.exporting.protocol import MODULE_LINE, UnsupportedOperator
from onnxport.graph import store
from onnxport.graph.portable.builder import REPLACES

_OLDEST_USEFUL_OPSET = 11


def unsupported_operator(
    errors: Sequence[UnsupportedOperator], places: Mapping[str, Location]
) -> ExportError:
    """`places` has the first place at which the model uses each operator, in the order of use.

    An exporter stops at the first operator that it lacks. So the attempt that got furthest has
    translated the operators at which the others stopped, and its own is the one really missing.
    """

    def position(error: UnsupportedOperator) -> int:
        name = _name_in(places, error.operator)
        return list(places).index(name) if name else -1

    # Among equals the last attempt counts, as it has the newest opset.
    error = max(reversed(errors), key=position)
    name = _name_in(places, error.operator)
    later = f" It needs opset {error.first_opset}." if error.first_opset else ""
    return ExportError(
        f"The operator {error.operator} cannot be exported.{later}"
        + (f"\n{places[name]}" if name else ""),
        "Compute it with other operators.",
    )


def _name_in(places: Mapping[str, Location], operator: str) -> str | None:
    names = (operator, operator.strip("_"), operator.removeprefix("linalg_"))
    return next((name for name in names if name in places), None)


def half_precision_fix(model: onnx.ModelProto) -> str:
    """For a file that does not load: the cure, if it casts to a dtype that few operators take."""
    targets = {
        attribute.i
        for node in store.nodes(model)
        for attribute in node.attribute
        if node.op_type == "Cast" and attribute.name == "to"
    }
    if targets.isdisjoint({onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT16}):
        return ""
    return (
        "The model computes in half precision, as under torch.autocast, and many operators do not "
        "take that. Let it compute in float32 for the export."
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
            location = place_of(node, sources)
            return ExportError(
                f"The graph needs the operator {node.op_type}, which is forbidden "
                f"(node {node.name or 'without a name'})." + (f"\n{location}" if location else ""),
                "Compute it with other operators.",
                suggestions=_opset_without(node.op_type),
            )
    return None


def _opset_without(operator: str) -> list[Suggestion]:
    """Before an operator was added to ONNX, exporters wrote it with simpler ones."""
    schemas = onnx.defs.get_all_schemas_with_history()
    added = min(schema.since_version for schema in schemas if schema.name == operator)
    is_recent = added > _OLDEST_USEFUL_OPSET
    return [Suggestion("Or pass", {"opset": added - 1})] if is_recent else []


def place_of(node: onnx.NodeProto, sources: Mapping[str, str]) -> str:
    """The user's line and module that made a node, as far as they are known."""
    name = node.name.partition(REPLACES)[0]
    return str(_location(sources.get(name, ""), name) or "")


def _location(stack: str, node_name: str) -> Location | None:
    # TorchScript lists the innermost frame first, and dynamo lists it last.
    frames = re.findall(r"^(.+?)\((\d+)\): ", stack, re.MULTILINE)
    frames = frames or re.findall(r'File "(.+?)", line (\d+)', stack)[::-1]
    named = re.search(rf"^{MODULE_LINE}(.*)", stack, re.MULTILINE)
    module = named[1] if named else ".".join(node_name.split("/")[2:-1])
    places = [Location(file, int(line)) for file, line in frames if is_user_code(file)]
    if not places:
        return None
    own = next((place for place in places if is_own_code(place.file)), None)
    return replace(places[0], module=module, caller=None if own is places[0] else own)
