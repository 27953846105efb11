"""The tasks that call the model once, and make their answer from its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from onnxport import InputError, Inputs, Reference, notice
from onnxport_transformers import texts
from onnxport_transformers.part import Part, Preparation, Step
from onnxport_transformers.source import Source

_THRESHOLD = 0.5


class Outputs(nn.Module):
    """Gives some of a model's outputs, and keeps it from filling a cache."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        model.config.use_cache, model.config.return_dict = False, True

    def forward(self, **inputs: Tensor) -> list[Tensor]:
        outputs = self.model(**inputs)
        return [outputs[name] for name in self.names]


class ImageEncoder(nn.Module):
    """Gives the pooled output, or the first token of a model that has no trained one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        encode = getattr(self.model, "get_image_features", self.model)
        outputs = encode(pixel_values=pixel_values, return_dict=True)
        if "pooler_output" in outputs:
            return outputs.pooler_output.flatten(1)
        return outputs.last_hidden_state[:, 0]


def called_once(
    module: nn.Module,
    preparation: Preparation,
    outputs: Sequence[str],
    after: list[Step],
    answer: Callable[[Any], dict[str, Any]],
    measure: Literal["top1", "cosine"] | None = None,
) -> Part:
    """`answer` gives the framework's own, for a text, an image or a sound."""

    def infer(path: Path) -> Reference:
        return preparation.reference(path, answer(preparation.read(path)))

    steps = [*preparation.steps, {"kind": "run", "inputs": preparation.step_inputs}, *after]
    return Part(module, Inputs(preparation.inputs), outputs, steps, infer, measure)


def classifier(source: Source, model: Any, preparation: Preparation) -> Part:
    is_text, activation = "input_ids" in preparation.inputs, _activation(model.config)
    task, role = ("text", "tokenizer") if is_text else ("image", "image_processor")
    pipeline = _pipeline(f"{task}-classification", model, **{role: preparation.processor})

    def answer(raw: Any) -> dict[str, Any]:
        if is_text:
            return pipeline()([dict(zip(("text", "text_pair"), raw, strict=False))], top_k=1)[0][0]
        # The pipeline's own first step would make a grey image RGB.
        return pipeline().postprocess(pipeline().forward(preparation.process(raw)), top_k=1)[0]

    if is_text and not _takes_a_batch(model, preparation):
        notice("The batch is fixed at 1, since the model's config has no pad_token_id.")
        inputs = {n: replace(i, shape=(1, *i.shape[1:])) for n, i in preparation.inputs.items()}
        preparation = replace(preparation, inputs=inputs)
    after: list[Step] = [] if activation == "none" else [{"kind": activation}]
    after.append({"kind": "classify", "labels": labels_of(model.config)})
    measure: Any = "top1" if activation == "softmax" else None
    return called_once(Outputs(model, ["logits"]), preparation, ["logits"], after, answer, measure)


def tagger(source: Source, model: Any, preparation: Preparation) -> Part:
    pipeline = _pipeline("token-classification", model, tokenizer=preparation.processor)

    def answer(raw: list[str]) -> dict[str, Any]:
        text, *second = raw
        if second:
            raise InputError("The pipeline takes no pair of texts")
        entities = [
            {"label": found["entity_group"], "score": float(found["score"])}
            | {"start": found["start"], "end": found["end"]}
            for found in pipeline()(text, aggregation_strategy="simple")
        ]
        return {"entities": entities}

    after: list[Step] = [{"kind": "softmax", "axis": -1}]
    after.append({"kind": "entities", "labels": labels_of(model.config)})
    return called_once(Outputs(model, ["logits"]), preparation, ["logits"], after, answer)


def image_embedder(source: Source, model: Any, preparation: Preparation) -> Part:
    module, after = ImageEncoder(model), [{"kind": "embedding"}]

    def answer(image: Any) -> dict[str, Any]:
        return {"embedding": module(preparation.process(image)["pixel_values"])[0].numpy()}

    return called_once(module, preparation, ["embedding"], after, answer, "cosine")


def detector(source: Source, model: Any, preparation: Preparation) -> Part:
    labels, names = labels_of(model.config), ["logits", "pred_boxes"]

    def answer(image: Any) -> dict[str, Any]:
        (found,) = preparation.processor.post_process_object_detection(
            model(**preparation.process(image)), _THRESHOLD, target_sizes=[image.size[::-1]]
        )
        columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
        boxes = [
            {"label": labels[label], "score": score, "box": box}
            for label, score, box in zip(*columns, strict=True)
        ]
        return {"boxes": sorted(boxes, key=lambda box: -box["score"])}

    with torch.no_grad():
        has_background = model(**preparation.example).logits.shape[-1] > len(labels)
    after: list[Step] = [{"kind": "softmax", "axis": -1} if has_background else {"kind": "sigmoid"}]
    after.append({"kind": "boxes", "labels": labels, "threshold": _THRESHOLD})
    return called_once(Outputs(model, names), preparation, names, after, answer)


def transcriber(source: Source, model: Any, preparation: Preparation) -> Part:
    tokenizer = texts.load_tokenizer(source)

    def answer(sound: Any) -> dict[str, Any]:
        best = model(**preparation.process(sound)).logits[0].argmax(-1)
        return {"text": tokenizer.decode(best, clean_up_tokenization_spaces=False)}

    last: Step = {"kind": "missing", "name": type(tokenizer).__name__}
    if isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        special = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: " "}
        tokens: Any = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        pieces = [special.get(t, t.lower() if tokenizer.do_lower_case else t) for t in tokens]
        last = {"kind": "decode_speech", "dictionary": pieces}
    return called_once(Outputs(model, ["logits"]), preparation, ["logits"], [last], answer)


def _takes_a_batch(model: Any, preparation: Preparation) -> bool:
    """A classifier that reads its last token finds that by the padding's id."""
    if getattr(model.config, "pad_token_id", None) is not None:
        return True
    try:
        model(**{name: torch.cat([row, row]) for name, row in preparation.example.items()})
    except ValueError:
        return False
    return True


def _pipeline(task: Any, model: Any, **processor: Any) -> Callable[[], Any]:
    """It is made when it is first needed, since its import is slow."""
    return cache(lambda: transformers.pipeline(task, model, device="cpu", **processor))


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, index)) for index in range(config.num_labels)]


def _activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    are_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if are_independent else "softmax"
