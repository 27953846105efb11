"""The framework's own answer for each task, which the file's answers are held to.

Each function loads the model a second time, as a user of the framework would, and only when the
first answer is needed. Nothing here may use the module that is exported, or the model inside it: a
fault in those would then be in the reference too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers

from onnxport import InputError
from onnxport_transformers.part import Preparation
from onnxport_transformers.source import Source

Answer = Callable[[Any], dict[str, Any]]
"""Takes a text or a pair as a list, an image, or a sound."""

# The file computes in float32, also where the checkpoint has half precision.
_FLOAT32: dict[str, Any] = {"dtype": torch.float32}


def text_class(source: Source, preparation: Preparation) -> Answer:
    pipeline = _pipeline("text-classification", source, tokenizer=preparation.processor)

    def answer(raw: list[str]) -> dict[str, Any]:
        return pipeline()([dict(zip(("text", "text_pair"), raw, strict=False))], top_k=1)[0][0]

    return answer


def image_class(source: Source, preparation: Preparation) -> Answer:
    pipeline = _pipeline("image-classification", source, image_processor=preparation.processor)

    def answer(image: Any) -> dict[str, Any]:
        # The pipeline's own first step would make a grey image RGB.
        return pipeline().postprocess(pipeline().forward(preparation.process(image)), top_k=1)[0]

    return answer


def entities(source: Source, preparation: Preparation) -> Answer:
    pipeline = _pipeline("token-classification", source, tokenizer=preparation.processor)

    def answer(raw: list[str]) -> dict[str, Any]:
        text, *second = raw
        if second:
            raise InputError("The pipeline takes no pair of texts")
        found = [
            {"label": entity["entity_group"], "score": float(entity["score"])}
            | {"start": entity["start"], "end": entity["end"]}
            for entity in pipeline()(text, aggregation_strategy="simple")
        ]
        return {"entities": found}

    return answer


def transcript(source: Source, preparation: Preparation, tokenizer: Any) -> Answer:
    task, extractor = "automatic-speech-recognition", preparation.processor
    pipeline = _pipeline(task, source, feature_extractor=extractor, tokenizer=tokenizer)
    return lambda sound: {"text": pipeline()(sound)["text"]}


def boxes(source: Source, preparation: Preparation, threshold: float) -> Answer:
    pipeline = _pipeline("object-detection", source, image_processor=preparation.processor)

    def answer(image: Any) -> dict[str, Any]:
        # The pipeline's own last step would round the corners to whole pixels.
        model = pipeline().model
        (found,) = preparation.processor.post_process_object_detection(
            model(**preparation.process(image)), threshold, target_sizes=[image.size[::-1]]
        )
        columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
        listed = [
            {"label": str(model.config.id2label[label]), "score": score, "box": box}
            for label, score, box in zip(*columns, strict=True)
        ]
        return {"boxes": sorted(listed, key=lambda box: -box["score"])}

    return answer


def projection(source: Source, preparation: Preparation) -> Answer:
    """Answer with a class such as CLIPVisionModelWithProjection, which no pipeline loads."""
    load = _pretrained(source, getattr(transformers, source.config.architectures[0]))

    def answer(raw: Any) -> dict[str, Any]:
        model, _ = load()
        outputs = model(**preparation.process(raw), return_dict=True)
        return {
            "embedding": outputs.get("image_embeds", outputs.get("text_embeds")).ravel().numpy()
        }

    return answer


def image_features(source: Source, preparation: Preparation) -> Answer:
    load = _pretrained(source, transformers.AutoModel)

    def answer(image: Any) -> dict[str, Any]:
        model, report = load()
        encode = getattr(model, "get_image_features", model)
        outputs = encode(**preparation.process(image), return_dict=True)
        is_random = any("pooler." in key for key in report["missing_keys"])
        if "pooler_output" in outputs and not is_random:
            return {"embedding": outputs.pooler_output.ravel().numpy()}
        (hidden,) = outputs.last_hidden_state.numpy()
        return {"embedding": hidden[0] if hidden.ndim == 2 else hidden.mean((1, 2))}

    return answer


def sentence_embedding(load: Callable[..., Any]) -> Answer:
    """`load` makes a `SentenceTransformer`, and takes the keywords for its body."""
    model = cache(lambda: load(**_FLOAT32))

    def answer(raw: list[str]) -> dict[str, Any]:
        return {"embedding": model().encode([one_or_pair(raw)], show_progress_bar=False)[0]}

    return answer


def one_or_pair(raw: list[str]) -> str | list[str]:
    return raw[0] if len(raw) == 1 else raw


def pair_score(load: Callable[..., Any], labels: list[str]) -> Answer:
    """`load` makes a `CrossEncoder`, and takes the keywords for its body."""
    loaded = cache(lambda: load(**_FLOAT32).eval())

    def answer(raw: list[str]) -> dict[str, Any]:
        model = loaded()
        if len(raw) == 2:
            scores = model.predict([raw], show_progress_bar=False, convert_to_tensor=True)
        else:  # `predict` takes only pairs.
            features = model.preprocess(raw, prompt=model.prompts.get(model.default_prompt_name))
            scores = model.activation_fn(model(features)["scores"])
        best = int(scores.argmax())
        return {"label": labels[best] if labels else best, "score": float(scores.max())}

    return answer


def _pipeline(task: Any, source: Source, **processors: Any) -> Callable[[], Any]:
    keywords = source.keywords | _FLOAT32 | processors
    keywords["model_kwargs"] = _on_a_cpu(source)
    return cache(lambda: transformers.pipeline(task, source.name, device="cpu", **keywords))


def _on_a_cpu(source: Source) -> dict[str, Any]:
    """Return what takes the place of a config's choice of attention that needs a GPU."""
    chosen = str(getattr(source.config, "_attn_implementation", ""))
    return {"attn_implementation": "eager"} if "flash" in chosen else {}


def _pretrained(source: Source, model_class: Any) -> Callable[[], Any]:
    keywords = source.keywords | _FLOAT32 | _on_a_cpu(source) | {"output_loading_info": True}
    return cache(lambda: model_class.from_pretrained(source.name, **keywords))
