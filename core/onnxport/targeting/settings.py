"""What the targets decide about a file before it is exported."""

from __future__ import annotations

from collections.abc import Sequence

from onnxport._support import context
from onnxport.errors import InputError
from onnxport.options import Options, first_opset
from onnxport.runtimes.targets.target_process import TargetProcess


def fitted_to(targets: Sequence[TargetProcess], options: Options) -> Options:
    """Return the options with the opset and the int8 scheme that every target takes."""
    changes: dict[str, object] = {}
    for target in sorted(targets, key=lambda target: -target.info.newest_opset):
        if (newest := target.info.newest_opset) < first_opset(options):
            limit = f"--target {target.name} loads no opset above {newest}"
            if first_opset(options.model_copy(update={"opset": newest})) > newest:
                raise InputError(f"{limit}, which is too old for int8.", "Drop one of the two.")
            if "opset" in options.model_fields_set:
                raise InputError(f"{limit}.", f"Drop --opset {options.opset}, or that target.")
            context.notice(f"The file has opset {newest}, since {limit}.")
            changes["opset"] = newest
        if options.precision == "int8" and target.info.int8 == "symmetric":
            if options.quantization == "dynamic":
                raise InputError(
                    f"--target {target.name} lacks the operators of dynamic int8.",
                    "Drop --quantization dynamic.",
                )
            changes["symmetric"] = True
    fitted = options.model_copy(update=changes)
    # These are defaults, and must not count as what the user asked for.
    fitted.model_fields_set.intersection_update(options.model_fields_set)
    return fitted
