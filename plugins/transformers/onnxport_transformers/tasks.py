"""The tasks, and which of them a model is for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from onnxport import InputError
from onnxport_transformers import embedding, generation, heads, images, sounds, texts
from onnxport_transformers.part import Part, Preparation
from onnxport_transformers.source import Source


@dataclass(frozen=True)
class Task:
    name: str
    auto_class: str
    classes: Any
    """transformers' own table, from each type of model to its classes for this task."""
    prepare: Callable[[Source, Any], Preparation]
    head: Callable[[Source, Any, Preparation], Part] | None = None
    """None for a model with an encoder and a decoder."""

    @property
    def has_encoder(self) -> bool:
        return self.head is None

    def class_names(self, config: Any) -> list[str]:
        remote = getattr(config, "auto_map", {}).get(self.auto_class, "").rpartition(".")[2]
        own = self.classes.get(config.model_type, ())
        return list(filter(None, [remote, *([own] if isinstance(own, str) else own)]))

    def build(self, source: Source, part: str | None) -> Part:
        if self is _SENTENCES:
            return embedding.of_sentences(source)
        model = source.model(getattr(transformers, self.auto_class))
        if self.has_encoder or self is _FEATURES:
            source.drop_untrained_pooler(model)
        preparation = self.prepare(source, model)
        head = self.head or (generation.encoder if part == "encoder" else generation.decoder)
        return head(source, model, preparation)


_SPEECH = "automatic-speech-recognition"
# fmt: off
_SENTENCES = Task("sentence-embedding", "AutoModel",
                  auto.MODEL_MAPPING_NAMES, texts.prepare, heads.classifier)
_FEATURES = Task("image-feature-extraction", "AutoModel",
                 auto.MODEL_MAPPING_NAMES, images.prepare, embedding.of_images)
_TASKS = (
    Task("text-classification", "AutoModelForSequenceClassification",
         auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, texts.prepare, heads.classifier),
    Task("token-classification", "AutoModelForTokenClassification",
         auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES, texts.prepare, heads.tagger),
    Task("text-generation", "AutoModelForCausalLM",
         auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, texts.prepare, generation.causal),
    Task("text2text-generation", "AutoModelForSeq2SeqLM",
         auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, texts.prepare),
    Task("image-classification", "AutoModelForImageClassification",
         auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, images.prepare, heads.classifier),
    Task("object-detection", "AutoModelForObjectDetection",
         auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES, images.prepare, heads.detector),
    Task("image-to-text", "VisionEncoderDecoderModel",
         {"vision-encoder-decoder": "VisionEncoderDecoderModel"}, images.prepare),
    Task(_SPEECH, "AutoModelForCTC",
         auto.MODEL_FOR_CTC_MAPPING_NAMES, sounds.prepare, heads.transcriber),
    Task(_SPEECH, "AutoModelForSpeechSeq2Seq",
         auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, sounds.prepare),
)
# fmt: on


def task_of(source: Source) -> Task:
    config, wanted = source.config, source.options.task
    takes_images = hasattr(config, "num_channels") or hasattr(config, "vision_config")
    takes_text = hasattr(config, "vocab_size") or hasattr(config, "text_config")
    tasks = (*_TASKS, *[_SENTENCES] * takes_text, *[_FEATURES] * takes_images)
    possible = [task for task in tasks if task.class_names(config)]
    if wanted:
        found = [task for task in possible if task.name == wanted]
    else:
        saved_as = set(config.architectures or ())
        found = [task for task in possible if saved_as & set(task.class_names(config))]
        has_classes = any(task.name == "text-classification" for task in found)
        if _SENTENCES in possible and not has_classes and source.has_file("modules.json"):
            found = [_SENTENCES]
    if len(found) == 1:
        return found[0]
    names = ", ".join(dict.fromkeys(task.name for task in possible))
    fix = f"Choose with --task: {names}." if names else "Export it with --plugin generic."
    if wanted:
        raise InputError(f"A model of the type {config.model_type} has no task {wanted}.", fix)
    kind = (config.architectures or [config.model_type])[0]
    raise InputError(f"{source.name} is a {kind}, which names no task of this plugin.", fix)
