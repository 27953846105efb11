"""Tells which runs are judged on texts. Importing this is cheap."""

from __future__ import annotations

from onnxport._runner import files, network, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport.errors import InputError
from onnxport.options import Options
from onnxport.precision.language.samples import read_text


def is_language_model(steps: pipeline.Pipeline | None) -> bool:
    """Tell whether the file continues a text by itself, without an encoder."""
    return steps is not None and isinstance(steps.inference, Generate) and not steps.inference.start


def is_judged_on_texts(
    options: Options, steps: pipeline.Pipeline | None, calls: network.Network
) -> bool:
    """Tell whether the gate is that on texts. Raise if the options need it and it cannot be."""
    needs_texts = options.precision == "int4" or options.quantization == "weights"
    is_open = options.quantization == "auto" and not (options.symmetric or options.measure)
    # Few other runtimes have MatMulNBits.
    suits_targets = options.precision == "fp16" or not options.target
    if options.precision != "fp32" and (needs_texts or (is_open and suits_targets)):
        if (obstacle := _obstacle(options, steps, calls)) is None:
            return True
        if needs_texts:
            flag = "--precision int4" if options.precision == "int4" else "--quantization weights"
            raise InputError(f"{flag} {obstacle[0]}", obstacle[1])
    if "max_perplexity" in options.model_dump(exclude_defaults=True):
        raise InputError("--max-perplexity has no effect on this gate.", "Drop it.")
    return False


def _obstacle(
    options: Options, steps: pipeline.Pipeline | None, calls: network.Network
) -> tuple[str, str] | None:
    """Return why the file cannot be judged on texts, and the cure. A bad text raises."""
    if steps is None or not is_language_model(steps):
        why = "is for language models that continue a text, and this is none."
        return why, "Pass --precision int8 alone."
    if not all(map(calls.range_of(calls.inputs[0].shape[1]).allows, (1, 2))):
        return "needs a file that takes any number of tokens.", "Leave that axis dynamic, from 1."
    given = list(filter(None, (options.samples, options.held_out)))
    found, others = files.find_files(given, steps.takes, [])
    for path in (*(file.path for file in found), *others):
        if path.suffix in (".npy", ".npz"):
            return f"is judged on texts, and {path} is none.", "Give texts as samples."
    for path in given:
        read_text(path, steps)
    return None
