"""The tasks that call the model once, and make their answer from its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from onnxport import Inputs, Reference, notice
from onnxport_transformers import end_token, references, texts
from onnxport_transformers.part import Part, Preparation, Step
from onnxport_transformers.source import Source

_THRESHOLD, _LOW_THRESHOLD = 0.5, 0.1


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
    """Gives the pooled output, or else the first token or the mean of the last feature map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        encode = getattr(self.model, "get_image_features", self.model)
        outputs = encode(pixel_values=pixel_values, return_dict=True)
        if "pooler_output" in outputs:
            return outputs.pooler_output.flatten(1)
        hidden = outputs.last_hidden_state
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))


def called_once(
    module: nn.Module,
    preparation: Preparation,
    outputs: Sequence[str],
    after: list[Step],
    answer: references.Answer,
    measure: Literal["top1", "cosine"] | None = None,
    caveat: str = "",
) -> Part:
    """Make the part of a module that is called once. `answer` gives the framework's own."""

    def infer(path: Path) -> Reference:
        return replace(preparation.reference(path, answer(preparation.read(path))), caveat=caveat)

    steps = [*preparation.steps, {"kind": "run", "inputs": preparation.step_inputs}, *after]
    return Part(module, Inputs(preparation.inputs), outputs, steps, infer, measure)


def image_classifier(source: Source, model: Any, preparation: Preparation) -> Part:
    return classifier(model, preparation, references.image_class(source, preparation))


def classifier(model: Any, preparation: Preparation, answer: references.Answer) -> Part:
    is_text, activation = "input_ids" in preparation.inputs, _activation(model.config)
    if is_text and not _takes_a_batch(model, preparation):
        notice("The batch is fixed at 1, since the model's config has no pad_token_id.")
        inputs = {n: replace(i, shape=(1, *i.shape[1:])) for n, i in preparation.inputs.items()}
        preparation = replace(preparation, inputs=inputs)
    after: list[Step] = [] if activation == "none" else [{"kind": activation}]
    after.append({"kind": "classify", "labels": labels_of(model.config)})
    measure: Any = "top1" if activation == "softmax" else None
    if end_token.is_read_by(model):
        module = end_token.EndTokenClassifier(model)
        part = called_once(module, preparation, ["logits"], after, answer, measure)
        return replace(part, inputs=replace(part.inputs, sampler=module.with_end_tokens))
    return called_once(Outputs(model, ["logits"]), preparation, ["logits"], after, answer, measure)


def tagger(source: Source, model: Any, preparation: Preparation) -> Part:
    answer = references.entities(source, preparation)
    after: list[Step] = [{"kind": "softmax", "axis": -1}]
    after.append({"kind": "entities", "labels": labels_of(model.config)})
    return called_once(Outputs(model, ["logits"]), preparation, ["logits"], after, answer)


def image_embedder(source: Source, model: Any, preparation: Preparation) -> Part:
    answer, after = references.image_features(source, preparation), [{"kind": "embedding"}]
    return called_once(ImageEncoder(model), preparation, ["embedding"], after, answer, "cosine")


def projector(source: Source, model: Any, preparation: Preparation) -> Part:
    output = "text_embeds" if "input_ids" in preparation.inputs else "image_embeds"
    answer, after = references.projection(source, preparation), [{"kind": "embedding"}]
    module = Outputs(model, [output])
    return called_once(module, preparation, ["embedding"], after, answer, "cosine")


def detector(source: Source, model: Any, preparation: Preparation) -> Part:
    labels, names = labels_of(model.config), ["logits", "pred_boxes"]
    answer = references.boxes(source, preparation)
    with torch.no_grad():
        outputs = model(**preparation.example)
    has_background = outputs.logits.shape[-1] > len(labels)
    after: list[Step] = [{"kind": "softmax", "axis": -1} if has_background else {"kind": "sigmoid"}]
    most = None if has_background else _most_boxes(preparation.processor, outputs)
    after.append({"kind": "boxes", "labels": labels, "threshold": _THRESHOLD, "max_boxes": most})

    def infer(path: Path, threshold: float = _THRESHOLD) -> Reference:
        reference = preparation.reference(path, answer(preparation.read(path), threshold))
        lower = ({"threshold": _LOW_THRESHOLD}, partial(infer, path, _LOW_THRESHOLD))
        return replace(reference, variants=[lower])

    usual = partial(answer, threshold=_THRESHOLD)
    part = called_once(Outputs(model, names), preparation, names, after, usual)
    return replace(part, infer=infer)


def _most_boxes(processor: Any, outputs: Any) -> int | None:
    """Return how many boxes the processor keeps when all pass, or None if it keeps them all.

    Some keep their best 100, and some as many as there are queries, so the processor is asked.
    """
    try:
        (found,) = processor.post_process_object_detection(outputs, -1.0, target_sizes=[(64, 64)])
    except Exception:  # The reference then fails as well, and the run says so.
        return None
    kept = len(found["scores"])
    return kept if kept < outputs.logits.numel() else None


def transcriber(source: Source, model: Any, preparation: Preparation) -> Part:
    tokenizer = texts.load_tokenizer(source)
    answer = references.transcript(source, preparation, tokenizer)
    last: Step = {"kind": "missing", "name": type(tokenizer).__name__}
    if type(tokenizer) is transformers.Wav2Vec2CTCTokenizer:
        special = {tokenizer.pad_token: "", tokenizer.word_delimiter_token: " "}
        tokens: Any = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        pieces = [special.get(t, t.lower() if tokenizer.do_lower_case else t) for t in tokens]
        last = {"kind": "decode_speech", "dictionary": pieces}
    module = Outputs(model, ["logits"])
    if not _has_ngram_decoder(source):
        return called_once(module, preparation, ["logits"], [last], answer)
    notice(
        "The model's n-gram decoder is left out: the runner takes the likeliest letters, which "
        "gives more errors. To use it, hand the file's logits to pyctcdecode."
    )
    after = [{"kind": "left_out", "name": "the n-gram decoder"}, last]
    caveat = "The framework ran without its n-gram decoder."
    return called_once(module, preparation, ["logits"], after, answer, caveat=caveat)


def _has_ngram_decoder(source: Source) -> bool:
    """Tell whether the processor has a language model. Releases name its class in other files."""
    home = source.processor_home
    files = ("preprocessor_config.json", "processor_config.json", "tokenizer_config.json")
    names = ((home.settings(file) or {}).get("processor_class") for file in files)
    return any(str(name).endswith("WithLM") for name in names)


def _takes_a_batch(model: Any, preparation: Preparation) -> bool:
    """A classifier that reads its last token finds that by the padding's id."""
    if getattr(model.config, "pad_token_id", None) is not None:
        return True
    try:
        model(**{name: torch.cat([row, row]) for name, row in preparation.example.items()})
    except ValueError:
        return False
    return True


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, index)) for index in range(config.num_labels)]


def _activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    are_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if are_independent else "softmax"
