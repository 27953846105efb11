"""The tasks, and which of them a model is for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from onnxport import InputError
from onnxport_transformers import (
    classes,
    generation,
    heads,
    images,
    questions,
    sentences,
    sounds,
    texts,
    zero_shot,
)
from onnxport_transformers.part import Part, Preparation
from onnxport_transformers.source import Source


@dataclass(frozen=True)
class Task:
    name: str
    auto_class: str
    classes: Any
    """transformers' own table, from each type of model to its classes for this task."""

    @property
    def has_encoder(self) -> bool:
        return False

    def class_names(self, config: Any) -> list[str]:
        remote = getattr(config, "auto_map", {}).get(self.auto_class, "").rpartition(".")[2]
        own = self.classes.get(config.model_type, ())
        return list(filter(None, [remote, *([own] if isinstance(own, str) else own)]))

    def build(self, source: Source, part: str | None) -> Part:
        raise NotImplementedError


@dataclass(frozen=True)
class SentenceTask(Task):
    """sentence-transformers loads the model, with the modules that it adds."""

    load: Callable[[Source], Part]

    def build(self, source: Source, part: str | None) -> Part:
        return self.load(source)


@dataclass(frozen=True)
class AutoTask(Task):
    """The auto class loads the model."""

    prepare: Callable[[Source, Any], Preparation]
    head: Callable[[Source, Any, Preparation], Part] | None = None
    """None for a model with an encoder and a decoder."""

    @property
    def has_encoder(self) -> bool:
        return self.head is None

    def build(self, source: Source, part: str | None) -> Part:
        model = source.model(self.auto_class)
        if self.has_encoder or self is _FEATURES:
            source.drop_untrained_pooler(model)
        head = self.head or (generation.encoder if part == "encoder" else generation.decoder)
        return head(source, model, self.prepare(source, model))


_SPEECH = "automatic-speech-recognition"
_BODIES = auto.MODEL_MAPPING_NAMES
_SENTENCES = SentenceTask("sentence-embedding", "AutoModel", _BODIES, sentences.embedder)
_RERANKING = SentenceTask("text-classification", "AutoModel", _BODIES, sentences.reranker)
# fmt: off
_FEATURES = AutoTask("image-feature-extraction", "AutoModel",
                     _BODIES, images.prepare, heads.image_embedder)
_TASKS = (
    AutoTask("text-classification", "AutoModelForSequenceClassification",
             auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, texts.prepare,
             zero_shot.text_classifier),
    AutoTask(zero_shot.TASK, "AutoModelForSequenceClassification",
             auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, texts.prepare,
             zero_shot.text_classifier),
    AutoTask("question-answering", "AutoModelForQuestionAnswering",
             auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES, texts.prepare, questions.answerer),
    AutoTask("token-classification", "AutoModelForTokenClassification",
             auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES, texts.prepare_for_entities,
             heads.tagger),
    AutoTask("text-generation", "AutoModelForCausalLM",
             auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, texts.prepare, generation.causal),
    AutoTask("text2text-generation", "AutoModelForSeq2SeqLM",
             auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, texts.prepare),
    AutoTask("image-classification", "AutoModelForImageClassification",
             auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, images.prepare,
             heads.image_classifier),
    AutoTask("object-detection", "AutoModelForObjectDetection",
             auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES, images.prepare, heads.detector),
    AutoTask("image-to-text", "VisionEncoderDecoderModel",
             {"vision-encoder-decoder": "VisionEncoderDecoderModel"}, images.prepare),
    AutoTask(_SPEECH, "AutoModelForCTC",
             auto.MODEL_FOR_CTC_MAPPING_NAMES, sounds.prepare, heads.transcriber),
    AutoTask(_SPEECH, "AutoModelForSpeechSeq2Seq",
             auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, sounds.prepare),
)
# fmt: on


def task_of(source: Source) -> Task:
    task = _find(source)
    if source.options.prompt_name is not None and not isinstance(task, SentenceTask):
        raise InputError(f"--prompt-name has no effect on {task.name}.", "Drop it.")
    return task


def _find(source: Source) -> Task:
    config, wanted = source.config, source.options.task
    if wanted in (None, _RERANKING.name) and sentences.is_cross_encoder(source):
        return _RERANKING
    takes_images = hasattr(config, "num_channels") or hasattr(config, "vision_config")
    takes_text = hasattr(config, "vocab_size") or hasattr(config, "text_config")
    embedders = _projections(source) or [*[_SENTENCES] * takes_text, *[_FEATURES] * takes_images]
    tasks: list[Task] = [*_TASKS, *embedders]
    possible = [task for task in tasks if task.class_names(config)]
    saved_as = set(config.architectures or ())
    trained = [task for task in possible if saved_as & set(task.class_names(config))]
    if wanted:
        found = [task for task in possible if task.name == wanted]
        _require_no_other_head(source, found, trained)
    else:
        # The file of a text-classification also serves for zero-shot.
        found = [task for task in trained if task.name != zero_shot.TASK]
        has_classes = any(task.name == "text-classification" for task in found)
        if _SENTENCES in possible and not has_classes and source.settings("modules.json"):
            found = [_SENTENCES]
    if len(found) == 1:
        return found[0]
    names = ", ".join(dict.fromkeys(task.name for task in possible))
    fix = f"Choose with --task: {names}." if names else "Export it with --plugin generic."
    if wanted:
        raise InputError(f"A model of the type {config.model_type} has no task {wanted}.", fix)
    if not getattr(config, "auto_map", None):
        classes.require_known_architecture(source)
    kind = (config.architectures or [config.model_type])[0]
    raise InputError(f"{source.name} is a {kind}, which names no task of this plugin.", fix)


def _projections(source: Source) -> list[Task]:
    """Return the task of a class such as CLIPVisionModelWithProjection, as a list of one or none.

    `AutoModel` would build that model without its projection.
    """
    name, *_ = source.config.architectures or [""]
    if not hasattr(transformers, name) or source.settings("modules.json"):
        return []
    own = {source.config.model_type: name}
    if name.endswith("VisionModelWithProjection"):
        return [AutoTask(_FEATURES.name, name, own, images.prepare, heads.projector)]
    if name.endswith("TextModelWithProjection"):
        return [AutoTask(_SENTENCES.name, name, own, texts.prepare, heads.projector)]
    return []


def _require_no_other_head(source: Source, wanted: list[Task], trained: list[Task]) -> None:
    """The heads of two tasks may have one name and shape, and then their weights load."""
    asked, own = ([task for task in tasks if task in _TASKS] for tasks in (wanted, trained))
    if asked and own and not any(task in own for task in asked):
        raise InputError(
            f"{source.name} is not trained for this task, but for {own[0].name}.", "Drop --task."
        )
