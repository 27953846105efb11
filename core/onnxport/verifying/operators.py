"""Errors about one operator, with the module and the line that use it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx

from onnxport.building.model.location import Location
from onnxport.building.model.source_files import is_own_code, is_user_code
from onnxport.errors import ExportError, InputError, Suggestion, did_you_mean
from onnxport.exporting.protocol import MODULE_LINE, UnsupportedOperator
from onnxport.graph import store
from onnxport.graph.store import REPLACES

_OLDEST_USEFUL_OPSET = 11


def unsupported_operator(
    errors: Sequence[UnsupportedOperator], places: Mapping[str, Location]
) -> ExportError:
    """Word the error for the operator that is really missing.

    `places` has the first place at which the model uses each operator, in the order of use. An
    exporter stops at the first operator that it lacks, so the attempt that got furthest has
    translated those at which the others stopped.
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


def require_known(forbidden: Collection[str]) -> None:
    known = {schema.name for schema in onnx.defs.get_all_schemas()}
    for name in forbidden:
        if name not in known:
            raise InputError(
                f"--forbid-op {name} is not an ONNX operator.", did_you_mean(name.title(), known)
            )


def forbidden_operator(
    model: onnx.ModelProto, forbidden: Collection[str], sources: Mapping[str, str]
) -> ExportError | None:
    """Return the error for a forbidden node, if any. `sources` has the stack that made each."""
    for node in store.nodes(model):
        if node.op_type in forbidden:
            location = place_of(node.name, sources)
            return ExportError(
                f"The graph needs the operator {node.op_type}, which is forbidden "
                f"(node {node.name or 'without a name'})." + (f"\n{location}" if location else ""),
                "Compute it with other operators.",
                suggestions=_opset_without(node.op_type),
            )
    return None


def _opset_without(operator: str) -> list[Suggestion]:
    """Suggest an opset from before the operator, at which exporters use simpler ones."""
    schemas = onnx.defs.get_all_schemas_with_history()
    added = min(schema.since_version for schema in schemas if schema.name == operator)
    is_recent = added > _OLDEST_USEFUL_OPSET
    return [Suggestion("Or pass", {"opset": added - 1})] if is_recent else []


def place_of(node_name: str, sources: Mapping[str, str]) -> str:
    """Return the user's line and module that made a node, as far as they are known."""
    name = node_name.partition(REPLACES)[0]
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
