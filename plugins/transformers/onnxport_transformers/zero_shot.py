"""Lets a classifier that is trained on entailment also classify by labels of the user's choice."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers.tokenization_utils_base import LARGE_INTEGER

from onnxport import InputError, Reference, notice
from onnxport_transformers import heads, references
from onnxport_transformers.part import Part, Preparation, Step
from onnxport_transformers.source import Source

TASK = "zero-shot-classification"
_LABELS = ["travel", "food and drink", "art"]
_SETTINGS: list[dict[str, Any]] = [
    {"candidate_labels": _LABELS},
    {"candidate_labels": _LABELS[:2], "hypothesis_template": "It is {}", "multi_label": True},
]


def text_classifier(source: Source, model: Any, preparation: Preparation) -> Part:
    """Make the part of any classifier of texts, with the steps for zero-shot where they apply."""
    is_asked, entailment = source.options.task == TASK, _entailment(model.config)
    if is_asked and entailment is None:
        raise InputError(
            f"{source.name} has no label for entailment, which {TASK} needs.",
            "Name a model that is trained on NLI. If this one is, call that label entailment "
            "under label2id in config.json.",
        )
    pipeline = references.text_pipeline(source, preparation)
    part = heads.classifier(model, preparation, references.text_class(pipeline))
    if entailment is None or preparation.steps[-1]["kind"] == "missing":
        return part
    if not is_asked:
        notice("Give the runner --candidate-labels to use this model for zero-shot classification.")
    with_labels = references.zero_shot(pipeline)

    def infer(path: Path) -> Reference:
        assert part.infer
        text, *second = preparation.read(path)
        variants = [(settings, partial(with_labels, text, **settings)) for settings in _SETTINGS]
        return replace(part.infer(path), variants=() if second else variants)

    read, tokenize, run, *after = part.steps
    limits = (tokenize["max_length"], preparation.processor.model_max_length)
    cut_at = min((limit for limit in limits if 0 < limit < LARGE_INTEGER), default=0)
    # The pipeline takes the column at the other end for the opposite, whatever its name is.
    opposite = 0 if entailment else model.config.num_labels - 1
    steps: list[Step] = [read, {"kind": "hypothesize", "expects_labels": is_asked}]
    steps += [tokenize | {"kind": "tokenize_premise", "cut_at": cut_at}, run]
    steps += [{"kind": "rank_hypotheses", "entailment": entailment, "contradiction": opposite}]
    return replace(part, steps=[*steps, *after], infer=infer)


def _entailment(config: Any) -> int | None:
    """Return the column of that label, which is found as the pipeline finds it."""
    named = (config.label2id or {}).items()
    found = next((index for name, index in named if str(name).lower().startswith("entail")), None)
    return found if config.num_labels > 1 and found in range(config.num_labels) else None
