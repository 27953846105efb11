"""The models of sentence-transformers: those that embed a text, and those that score a pair."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import onnxport
from onnxport_transformers import classes, prompts, references, texts
from onnxport_transformers.heads import called_once, labels_of
from onnxport_transformers.part import Part, Preparation, Step
from onnxport_transformers.source import LOADING, Source

_AUTO_CLASSES = {
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
    "fill-mask": "AutoModelForMaskedLM",
}
"""What sentence-transformers loads a body with, for each of its tasks that has no `AutoModel`."""


class Embedding(nn.Module):
    def __init__(self, model: Any, prompt_length: int | None) -> None:
        super().__init__()
        self.model = model
        self.constants = {"prompt_length": prompt_length} if prompt_length else {}

    def forward(self, **inputs: Tensor) -> Tensor:
        embedding = self.model(inputs | self.constants)["sentence_embedding"]
        return embedding[:, : self.model.truncate_dim] if self.model.truncate_dim else embedding


class Scores(nn.Module):
    def __init__(self, model: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.model, self.activation = model, activation

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.activation(self.model(inputs)["scores"])


def is_cross_encoder(source: Source) -> bool:
    """Each release of sentence-transformers has marked one in another place."""
    config = source.config
    return bool(
        _saved_as(source) == "CrossEncoder"
        or "activation_fn" in (getattr(config, "sentence_transformers", None) or {})
        or getattr(config, "sbert_ce_default_activation_function", None)
    )


def _saved_as(source: Source) -> str:
    saved = source.settings("config_sentence_transformers.json") or {}
    return saved.get("model_type", "SentenceTransformer")


def embedder(source: Source) -> Part:
    from sentence_transformers import SentenceTransformer

    # The library would silently make another model of it.
    if (kind := _saved_as(source)) != "SentenceTransformer":
        raise onnxport.InputError(
            f"{source.name} is a {kind}, and not a model of sentence embeddings.",
            "Drop --task." if kind == "CrossEncoder" else "Export it with --plugin generic.",
        )
    if source.settings("modules.json") is None:
        onnxport.notice("The model names no pooling, so it gets that of sentence-transformers.")
    model, preparation = _load(source, SentenceTransformer)
    answer = references.sentence_embedding(partial(_construct, source, SentenceTransformer))
    prompt_length: Any = preparation.process(["a"]).get("prompt_length")
    module, after = Embedding(model, prompt_length), [{"kind": "embedding"}]
    part = called_once(module, preparation, ["embedding"], after, answer, "cosine")
    return prompts.with_prompts(part, model, preparation, answer)


def reranker(source: Source) -> Part:
    from sentence_transformers import CrossEncoder

    model, preparation = _load(source, CrossEncoder)
    labels = labels_of(model.config) if model.num_labels == model.config.num_labels else []
    answer = references.pair_score(partial(_construct, source, CrossEncoder), labels)
    activation = type(model.activation_fn)
    after: list[Step] = [{"kind": "sigmoid"}] if activation is nn.Sigmoid else []
    after.append({"kind": "classify", "labels": labels})
    if activation in (nn.Sigmoid, nn.Identity):
        module, output = Scores(model, nn.Identity()), "logits"
    else:  # No step expresses another activation, so it goes into the graph.
        module, output = Scores(model, model.activation_fn), "scores"
    part = called_once(module, preparation, [output], after, answer)
    return prompts.with_prompts(part, model, preparation, answer)


def _construct(source: Source, model_class: Any, **body_keywords: Any) -> Any:
    with source.loading("modules"):
        model = model_class(
            source.name, device="cpu", model_kwargs=body_keywords, **source.keywords
        )
    if source.options.processor:
        model[0].processor = texts.load_tokenizer(source)
    if source.options.prompt_name is not None:
        prompts.make_default(model, source.options.prompt_name)
    return model


def _import_own_activations(source: Source) -> None:
    """Import each activation that is not torch's, or refuse the model if its code is not trusted.

    sentence-transformers would put its default one in that place. Nor does it look for the
    activation's module in the model's folder or the working directory.
    """
    for path in _activations(source):
        if not path or path.startswith("torch."):
            continue
        if not source.options.trust_remote_code:
            raise classes.own_code_error(source.name, f"an activation of its own, {path}")
        module = path.rpartition(".")[0]
        beside = Path(source.name, f"{module}.py")
        onnxport.import_code(beside if beside.is_file() else module)


def _activations(source: Source) -> Iterator[str | None]:
    """Yield the class path of each Dense layer's activation, and those of a cross-encoder."""
    for module in source.settings("modules.json") or ():
        if module["type"].endswith(".Dense"):
            saved = source.settings(Path(module["path"], "config.json").as_posix()) or {}
            yield saved.get("activation_function")
    yield (source.settings("config_sentence_transformers.json") or {}).get("activation_fn")
    yield (getattr(source.config, "sentence_transformers", None) or {}).get("activation_fn")
    yield getattr(source.config, "sbert_ce_default_activation_function", None)


def _load(source: Source, model_class: Any) -> tuple[Any, Preparation]:
    _import_own_activations(source)
    model = _construct(source, model_class, **LOADING)
    body, task = model.transformers_model, getattr(model[0], "transformer_task", "")
    source.check_body(body, _AUTO_CLASSES.get(task, "AutoModel"))
    source.drop_untrained_pooler(body)
    body.config.use_cache = False
    if not source.options.processor:
        classes.require_named_processor(source, model.tokenizer, "AutoTokenizer")
    texts.require_vocabulary(model.tokenizer, source)
    cut_at = model[0].processing_kwargs.get("text", {}).get("max_length", model.max_seq_length)
    preparation = texts.with_tokenizer(model.tokenizer, body, cut_at)
    read, tokenize = preparation.steps
    if "message" in model[0].modality_config:
        tokenize = {"kind": "missing", "name": "the chat template"}
    prompt = model.prompts.get(model.default_prompt_name) or ""
    return model, replace(
        preparation,
        steps=[read, tokenize],
        process=lambda raw: model.preprocess([references.one_or_pair(raw)], prompt=prompt),
    )
