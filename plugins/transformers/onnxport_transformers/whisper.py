"""What is particular to Whisper: its start tokens, its timestamps, and sounds of any length."""

from __future__ import annotations

from typing import Any

from onnxport import Reference

_CHECKED_TOKENS = 24
"""Of each window. On a sound without speech, a model may write until it is full."""


def is_whisper(config: Any) -> bool:
    """Tell whether a generation config is Whisper's."""
    return hasattr(config, "no_timestamps_token_id")


def has_timestamps(model: Any) -> bool:
    config = getattr(model, "generation_config", None)
    return is_whisper(config) and model.config.vocab_size > _first_timestamp(config)


def _first_timestamp(config: Any) -> int:
    return config.no_timestamps_token_id + 1


def further_start(config: Any) -> list[list[int]]:
    """Return the tokens allowed at each position after the first, until the text begins."""
    return [*_language_and_task(config), [config.no_timestamps_token_id]]


def _language_and_task(config: Any) -> list[list[int]]:
    """Return the tokens allowed for the language and the task. Without a language, all are."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    languages, tasks = getattr(config, "lang_to_id", None), getattr(config, "task_to_id", {})
    language, task = getattr(config, "language", None), getattr(config, "task", None)
    if not languages:
        return []
    any_language = sorted(languages.values())
    if language or task:
        code = TO_LANGUAGE_CODE.get(str(language).lower(), language)
        chosen = languages.get(f"<|{code}|>", languages.get(code))
        return [[chosen] if chosen else any_language, [tasks[task or "transcribe"]]]
    forced = dict(getattr(config, "forced_decoder_ids", None) or ())
    chosen, task = forced.get(1), forced.get(2)
    return [any_language if chosen is None else [chosen], *([] if task is None else [[task]])]


def timestamp_settings(config: Any) -> dict[str, Any]:
    return {
        "timestamps": bool(getattr(config, "return_timestamps", False)),
        "first_timestamp": _first_timestamp(config),
        "latest_start": getattr(config, "max_initial_timestamp_index", None),
    }


def is_timed(config: Any, extractor: Any, sound: Any) -> bool:
    is_long = len(sound) // extractor.hop_length > extractor.nb_max_frames
    return is_long or bool(getattr(config, "return_timestamps", False))


def transcript(model: Any, extractor: Any, tokenizer: Any, sound: Any) -> Reference:
    """Return the segments that `generate()` gives, on the features that the pipeline gives it."""
    whole = {"truncation": False, "padding": "longest"} if len(sound) > extractor.n_samples else {}
    features = extractor(
        sound, sampling_rate=extractor.sampling_rate, return_tensors="pt", **whole
    ).input_features
    found = model.generate(
        features, return_timestamps=True, return_segments=True, max_new_tokens=_CHECKED_TOKENS
    )

    def text_of(tokens: Any) -> str:
        words = tokens[tokens < _first_timestamp(model.generation_config)]
        return tokenizer.decode(words.tolist(), skip_special_tokens=True)

    segments = [
        {"start": float(own["start"]), "end": float(own["end"]), "text": text_of(own["tokens"])}
        for own in found["segments"][0]
    ]
    (tokens,) = found["sequences"]
    answer = {"text": text_of(tokens), "tokens": tokens.tolist(), "segments": segments}
    first_window = features[..., : extractor.nb_max_frames].numpy()
    return Reference(first_window, answer, max_new_tokens=_CHECKED_TOKENS)
