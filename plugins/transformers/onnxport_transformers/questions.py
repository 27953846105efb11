"""Question answering: the model finds the answer as a span of a context."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnxport import Inputs, Reference
from onnxport_transformers import texts
from onnxport_transformers.heads import Outputs
from onnxport_transformers.part import Part, Preparation, Step
from onnxport_transformers.question_reference import QuestionReference
from onnxport_transformers.references import pretrained
from onnxport_transformers.source import Source

# Models for SQuAD are trained on windows of this size, and the pipeline of transformers 4 used it.
_WINDOW, _OVERLAP = 384, 128
_OUTPUTS = ["start_logits", "end_logits"]
_OTHER_SETTINGS: list[Mapping[str, Any]] = [
    {"handle_impossible_answer": True},
    {"align_to_words": False, "max_answer_len": 3},
]


def answerer(source: Source, model: Any, preparation: Preparation) -> Part:
    tokenizer, (read, tokenize) = preparation.processor, preparation.steps
    window = min(_WINDOW, tokenizer.model_max_length, texts.position_limit(model) or _WINDOW)
    overlap = min(_OVERLAP, window // 2)
    if tokenize["kind"] != "missing":
        tokenize = tokenize | {"kind": "tokenize_windows", "max_length": window, "overlap": overlap}
        tokenize["question_first"] = tokenizer.padding_side == "right"
    steps: list[Step] = [read, tokenize, {"kind": "run", "inputs": preparation.step_inputs}]
    steps.append({"kind": "answer_span", "no_answer_token": tokenizer.cls_token_id})
    load = pretrained(source, "AutoModelForQuestionAnswering")

    def infer(path: Path) -> Reference:
        reference = QuestionReference(load()[0], tokenizer, preparation.read(path), window, overlap)

        def answered(**settings: Any) -> Reference:
            return Reference(reference.ids, reference.answer(**settings))

        variants = [(settings, partial(answered, **settings)) for settings in _OTHER_SETTINGS]
        return Reference(reference.ids, reference.answer(), variants=variants)

    return Part(Outputs(model, _OUTPUTS), Inputs(preparation.inputs), _OUTPUTS, steps, infer)
