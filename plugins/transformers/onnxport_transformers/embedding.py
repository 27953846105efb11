"""The tasks whose answer is one vector."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

import onnxport
from onnxport_transformers import texts
from onnxport_transformers.heads import called_once
from onnxport_transformers.part import Part, Preparation
from onnxport_transformers.source import LOADING, Source

_ANSWER = [{"kind": "embedding"}]


class SentenceEncoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(inputs)["sentence_embedding"]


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


def of_sentences(source: Source) -> Part:
    from sentence_transformers import SentenceTransformer

    if not source.has_file("modules.json"):
        onnxport.notice("The model names no pooling, so it gets that of sentence-transformers.")
    other = source.options.processor
    with source.loading("modules"):
        model: Any = SentenceTransformer(
            source.name, device="cpu", model_kwargs=dict(LOADING), **source.keywords
        )
    body = model.transformers_model
    # sentence-transformers does not tell which weights were missing.
    source.model(type(body))
    source.drop_untrained_pooler(body)
    body.config.use_cache = False
    if other:
        model[0].processor = texts.load_tokenizer(source)
    texts.require_vocabulary(model.tokenizer, source)
    preparation = texts.with_tokenizer(model.tokenizer, body, cut_at=model.max_seq_length)
    prompt = model.prompts.get(model.default_prompt_name) or ""
    if prompt:
        read, tokenize = preparation.steps
        process = preparation.process
        preparation = replace(
            preparation,
            steps=[read | {"prefix": prompt}, tokenize],
            process=lambda raw: process([prompt + raw[0]]),
        )

    def answer(raw: list[str]) -> dict[str, Any]:
        (text,) = raw
        return {"embedding": model.encode(text, show_progress_bar=False)}

    module = SentenceEncoder(model)
    return called_once(module, preparation, ["embedding"], _ANSWER, answer, "cosine")


def of_images(source: Source, model: Any, preparation: Preparation) -> Part:
    module = ImageEncoder(model)

    def answer(image: Any) -> dict[str, Any]:
        return {"embedding": module(preparation.process(image)["pixel_values"])[0].numpy()}

    return called_once(module, preparation, ["embedding"], _ANSWER, answer, "cosine")
