"""Tells which runs are judged on texts. Importing this is cheap."""

from __future__ import annotations

from onnxport._runner import files, pipeline
from onnxport._runner.steps.generation import Generate
from onnxport.errors import InputError
from onnxport.options import Options


def is_language_model(steps: pipeline.Pipeline | None) -> bool:
    """Tell whether the file continues a text by itself, without an encoder."""
    return steps is not None and isinstance(steps.inference, Generate) and not steps.inference.start


def is_judged_on_texts(options: Options, steps: pipeline.Pipeline | None) -> bool:
    """Tell whether the gate is that on texts. Raise if the options need it and it cannot be."""
    flag = "--precision int4" if options.precision == "int4" else "--quantization weights"
    needs_texts = options.precision == "int4" or options.quantization == "weights"
    if options.precision != "fp32" and steps and is_language_model(steps):
        given = list(filter(None, (options.samples, options.held_out)))
        found, others = files.find_files(given, steps.takes, [])
        arrays = [p for p in (*(f.path for f in found), *others) if p.suffix in (".npy", ".npz")]
        if needs_texts and arrays:
            raise InputError(f"{flag} is judged on texts, and {arrays[0]} is none.", "Give texts.")
        is_open = options.quantization == "auto" and not (options.symmetric or options.measure)
        # Few other runtimes have MatMulNBits.
        suits_targets = options.precision == "fp16" or not options.target
        if needs_texts or (is_open and suits_targets and not arrays):
            return True
    if needs_texts:
        raise InputError(
            f"{flag} is for language models that continue a text, and this is none.",
            "Pass --precision int8 alone.",
        )
    if "max_perplexity" in options.model_dump(exclude_defaults=True):
        raise InputError("--max-perplexity has no effect on this gate.", "Drop it.")
    return False
