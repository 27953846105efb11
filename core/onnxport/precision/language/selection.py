"""Tells which runs are judged on texts. Importing this is cheap."""

from __future__ import annotations

from onnxport._runner import pipeline
from onnxport._runner.steps.generation import Generate
from onnxport.errors import InputError
from onnxport.options import Options


def is_language_model(steps: pipeline.Pipeline | None) -> bool:
    """Tell whether the file continues a text by itself, without an encoder."""
    return steps is not None and isinstance(steps.inference, Generate) and not steps.inference.start


def is_judged_on_texts(options: Options, steps: pipeline.Pipeline | None) -> bool:
    """Raise if the options need a language model and these steps are not one's, or the reverse."""
    needs_one = options.precision == "int4" or options.quantization == "weights"
    # Few other runtimes have MatMulNBits.
    is_left_open = options.quantization == "auto" and not (options.symmetric or options.measure)
    prefers_texts = is_left_open and (options.precision == "fp16" or not options.target)
    if is_language_model(steps) and options.precision != "fp32" and (needs_one or prefers_texts):
        return True
    if needs_one:
        flag = "--precision int4" if options.precision == "int4" else "--quantization weights"
        raise InputError(
            f"{flag} is for language models that continue a text, and this is none.",
            "Pass --precision int8 alone.",
        )
    if "max_perplexity" in options.model_dump(exclude_defaults=True):
        raise InputError("--max-perplexity has no effect on this gate.", "Drop it.")
    return False
