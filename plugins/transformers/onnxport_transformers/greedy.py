"""A generation config as steps, and what `generate()` gives under the same settings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import onnxport
from onnxport import Reference
from onnxport_transformers.options import Options
from onnxport_transformers.part import Preparation, Step
from onnxport_transformers.tokenizer_steps import detokenize_step

_CHECKED_TOKENS = 24
_CONTINUATION_TOKENS, _ANSWER_TOKENS = 20, 256
"""Where the config sets no length. An answer ends by itself, and a continuation may not."""
# Each setting that the runner does not follow, with the value that switches it off.
_NOT_FOLLOWED: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "guidance_scale": None,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "stop_strings": None,
    "max_time": None,
    "return_timestamps": False,
}


@dataclass(frozen=True)
class Greedy:
    model: Any
    preparation: Preparation
    tokenizer: Any
    limit: int | None
    """The most tokens that the decoder can hold."""
    options: Options

    @cached_property
    def steps(self) -> list[Step]:
        config, start = self.model.generation_config, self._start
        banned = [words[0] for words in config.bad_words_ids or () if len(words) == 1]
        stop = _as_list(config.eos_token_id)
        generate = {
            "kind": "generate",
            "source": "generate",
            "inputs": self.preparation.step_inputs,
            "start": start,
            "max_new_tokens": self._new_tokens,
            "min_new_tokens": config.min_new_tokens
            or max((config.min_length or 0) - len(start), 0),
            "max_length": self.limit or 0,
            "stop": stop,
            "suppress": [*_as_list(config.suppress_tokens), *sorted(set(banned) - set(stop))],
            "suppress_first": _as_list(config.begin_suppress_tokens),
            "force_first": config.forced_bos_token_id,
            "force_last": next(iter(_as_list(config.forced_eos_token_id)), None),
            "restart_after": self._restart_after,
            "not_followed": list(self._switched_off),
        }
        if "min_length" in self._switched_off:
            generate["min_new_tokens"] = config.min_new_tokens or 0
        if names := ", ".join(self._switched_off):
            onnxport.notice(f"The runner decodes greedily, and does not follow {names}.")
        return [generate, self._detokenize()]

    def infer(self, path: Path) -> Reference:
        inputs = self.preparation.tensors(path)
        prompt = [] if self._start else inputs["input_ids"][0].tolist()
        given = len(self._start or prompt)
        count = min(_CHECKED_TOKENS, self.limit - given if self.limit else _CHECKED_TOKENS)

        def generate(**settings: Any) -> list[int]:
            settings |= {"max_new_tokens": count, "return_dict_in_generate": True}
            generated = self.model.generate(**inputs, **self._switched_off | settings)
            return generated.sequences[0, given:].tolist()

        tokens = generate()
        before, whole = (self._decoded(ids) for ids in (prompt, prompt + tokens))
        answer = {"text": whole[len(before) :], "tokens": tokens}
        has_stopped = tokens[-1] in _as_list(self.model.generation_config.eos_token_id)
        unstopped = generate(min_new_tokens=count) if has_stopped else ()
        return replace(self.preparation.reference(path, answer), unstopped_tokens=unstopped)

    def _decoded(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def _detokenize(self) -> Step:
        step = detokenize_step(self.tokenizer)
        is_there = any(earlier["kind"] == "tokenize" for earlier in self.preparation.steps)
        return step | {"tokenizer": ""} if is_there and "tokenizer" in step else step

    @property
    def _new_tokens(self) -> int:
        config = self.model.generation_config
        usual = _ANSWER_TOKENS if self._start else _CONTINUATION_TOKENS
        from_length = config.max_length and config.max_length - len(self._start)
        return self.options.max_new_tokens or config.max_new_tokens or from_length or usual

    @property
    def _restart_after(self) -> int:
        """Phi-3 and its kin drop their cache where they turn to the positions of long texts."""
        has_own_steps = "prepare_inputs_for_generation" in vars(type(self.model))
        length = getattr(self.model.config, "original_max_position_embeddings", 0)
        return length if has_own_steps and not self._start else 0

    @cached_property
    def _switched_off(self) -> dict[str, Any]:
        config = self.model.generation_config
        neutral = dict(_NOT_FOLLOWED)
        if not self._start:
            # Without an encoder, both of these count the prompt too.
            neutral["min_length"] = 0
            is_overruled = self.options.max_new_tokens or config.max_new_tokens
            if not is_overruled and config.max_length != self.limit:
                neutral["max_length"] = None
        if all(len(words) == 1 for words in config.bad_words_ids or ()):
            del neutral["bad_words_ids"]
        return {k: v for k, v in neutral.items() if getattr(config, k, None) not in (None, v)}

    @cached_property
    def _start(self) -> list[list[int]]:
        """The tokens that may stand at each of the decoder's first positions."""
        if not self.model.config.is_encoder_decoder:
            return []
        config = self.model.generation_config
        first = config.decoder_start_token_id
        start = [[config.bos_token_id if first is None else first]]
        if not hasattr(config, "no_timestamps_token_id"):
            return start
        return [*start, *_language_and_task(config), [config.no_timestamps_token_id]]


def _language_and_task(config: Any) -> list[list[int]]:
    """Whisper's. Without a language in the config, the decoder picks the one that it hears."""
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
    return [_as_list(forced.get(1)) or any_language, *filter(None, [_as_list(forced.get(2))])]


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else np.ravel(tokens).tolist()
