"""The framework's own answer for each task, which the file's answers are held to.

Each function loads the model a second time, as a user of the framework would, and only when the
first answer is needed. Nothing here may use the module that is exported, or the model inside it: a
fault in those would then be in the reference too.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers

from onnxport import InputError, Reference
from onnxport_transformers.part import Preparation
from onnxport_transformers.source import Source

Answer = Callable[[Any], dict[str, Any]]
"""Takes a text or a pair as a list, an image, or a sound."""

# The file computes in float32, also where the checkpoint has half precision.
_FLOAT32: dict[str, Any] = {"dtype": torch.float32}


def text_pipeline(source: Source, preparation: Preparation) -> Callable[[], Any]:
    return _pipeline("text-classification", source, tokenizer=preparation.processor)


def text_class(pipeline: Callable[[], Any]) -> Answer:
    def answer(raw: list[str]) -> dict[str, Any]:
        return pipeline()([dict(zip(("text", "text_pair"), raw, strict=False))], top_k=1)[0][0]

    return answer


def zero_shot(classifier: Callable[[], Any]) -> Callable[..., Reference]:
    """Answer with the model of a `text_pipeline`, given a text and the pipeline's keywords."""

    @cache
    def pipeline() -> Any:
        # It gives its tokenizer a token for padding, if that has none.
        model, tokenizer = classifier().model, copy.deepcopy(classifier().tokenizer)
        task: Any = "zero-shot-classification"
        return transformers.pipeline(task, model, tokenizer=tokenizer, device="cpu")

    def infer(text: str, **settings: Any) -> Reference:
        found = pipeline()(text, **settings)
        ranked = zip(found["labels"], found["scores"], strict=True)
        top = [{"label": label, "score": score} for label, score in ranked]
        settings.pop("multi_label", None)
        rows = [row["input_ids"][0].tolist() for row in pipeline().preprocess(text, **settings)]
        return Reference(padded_rows(rows), top[0] | {"top": top})

    return infer


def padded_rows(rows: list[list[int]]) -> Any:
    """Return the token ids as one array, with zeros behind the shorter rows."""
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True).numpy()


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


def boxes(source: Source, preparation: Preparation) -> Callable[..., dict[str, Any]]:
    pipeline = _pipeline("object-detection", source, image_processor=preparation.processor)

    def answer(image: Any, threshold: float) -> dict[str, Any]:
        # The pipeline's own last step would round the corners to whole pixels.
        model = pipeline().model
        (found,) = preparation.processor.post_process_object_detection(
            model(**preparation.process(image)), threshold, target_sizes=[image.size[::-1]]
        )
        columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
        listed = [
            {"label": str(model.config.id2label[index]), "index": index, "score": score, "box": box}
            for index, score, box in zip(*columns, strict=True)
        ]
        return {"boxes": sorted(listed, key=lambda box: -box["score"])}

    return answer


def projection(source: Source, preparation: Preparation) -> Answer:
    """Answer with a class such as CLIPVisionModelWithProjection, which no pipeline loads."""
    load = pretrained(source, source.config.architectures[0])

    def answer(raw: Any) -> dict[str, Any]:
        model, _ = load()
        outputs = model(**preparation.process(raw), return_dict=True)
        return {
            "embedding": outputs.get("image_embeds", outputs.get("text_embeds")).ravel().numpy()
        }

    return answer


def image_features(source: Source, preparation: Preparation) -> Answer:
    load = pretrained(source, "AutoModel")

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


def sentence_embedding(load: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """`load` makes a `SentenceTransformer`, and takes the keywords for its body."""
    model = cache(lambda: load(**_FLOAT32))

    def answer(raw: list[str], **prompt: str) -> dict[str, Any]:
        (embedding,) = model().encode([one_or_pair(raw)], show_progress_bar=False, **prompt)
        return {"embedding": embedding}

    return answer


def one_or_pair(raw: list[str]) -> str | list[str]:
    return raw[0] if len(raw) == 1 else raw


def pair_score(load: Callable[..., Any], labels: list[str]) -> Callable[..., dict[str, Any]]:
    """`load` makes a `CrossEncoder`, and takes the keywords for its body."""
    loaded = cache(lambda: load(**_FLOAT32).eval())

    def answer(raw: list[str], **prompt: str) -> dict[str, Any]:
        model = loaded()
        if len(raw) == 2:
            scores = model.predict([raw], show_progress_bar=False, convert_to_tensor=True, **prompt)
        else:  # `predict` takes only pairs.
            name = prompt.get("prompt_name", model.default_prompt_name)
            features = model.preprocess(raw, prompt=prompt.get("prompt", model.prompts.get(name)))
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


def pretrained(source: Source, class_name: str) -> Callable[[], Any]:
    """Return what loads the model with that class, and gives it with the report of loading."""
    model_class = getattr(transformers, class_name)
    keywords = source.keywords | _FLOAT32 | _on_a_cpu(source) | {"output_loading_info": True}
    return cache(lambda: model_class.from_pretrained(source.name, **keywords))
