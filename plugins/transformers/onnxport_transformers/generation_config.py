"""A generation config as the step `generate`, and what `generate()` gives under the same one."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import onnxport
from onnxport import Reference
from onnxport_transformers import whisper
from onnxport_transformers.options import Options
from onnxport_transformers.part import Preparation, Step
from onnxport_transformers.tokenizer_steps import detokenize_step

_CHECKED_TOKENS, _CHECKED_DRAWS = 24, 8
_CONTINUATION_TOKENS, _ANSWER_TOKENS, _CHAT_TOKENS = 256, 1024, 4096
"""Where the config sets no length. An answer ends by itself, and a continuation may not."""
# The settings that the step has under the same name, and with the same default.
_SAME = (
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("num_beams", "length_penalty", "early_stopping"),
)
# Each setting that the runner does not follow, with the value that switches it off.
_NOT_FOLLOWED: dict[str, Any] = {
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "penalty_alpha": None,
    "dola_layers": None,
    "guidance_scale": None,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "force_words_ids": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
    "typical_p": 1.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "condition_on_prev_tokens": False,
    "compression_ratio_threshold": None,
    "logprob_threshold": None,
    "no_speech_threshold": None,
}


@dataclass(frozen=True)
class Generation:
    """Makes the steps that generate, and the reference that they are held to."""

    model: Any
    preparation: Preparation
    tokenizer: Any
    limit: int | None
    """The most tokens that the decoder can hold."""
    options: Options

    @cached_property
    def steps(self) -> list[Step]:
        config = self._config
        stop = _as_list(config.eos_token_id)
        bad_words = [list(words) for words in config.bad_words_ids or ()]
        banned = {words[0] for words in bad_words if len(words) == 1}
        generate = {
            "kind": "generate",
            "source": "generate",
            "inputs": self.preparation.step_inputs,
            "start": self._start,
            "max_length": self.limit or 0,
            **self._lengths,
            "stop": stop,
            "stop_strings": self._stop_strings,
            "suppress": [*_as_list(config.suppress_tokens), *sorted(banned - set(stop))],
            "suppress_first": _as_list(config.begin_suppress_tokens),
            "bad_words": [words for words in bad_words if len(words) > 1],
            "force_first": config.forced_bos_token_id,
            "force_last": next(iter(_as_list(config.forced_eos_token_id)), None),
            **{name: getattr(config, name) for name in _SAME if getattr(config, name) is not None},
            "renormalizes": bool(config.renormalize_logits),
            **(whisper.timestamp_settings(config) if self._has_timestamps else {}),
            "restart_after": self._restart_after,
            "not_followed": list(self._switched_off),
        }
        if names := ", ".join(self._switched_off):
            onnxport.notice(f"The runner does not follow the generation config's {names}.")
        return [generate, self._detokenize]

    def infer(self, path: Path) -> Reference:
        with self._following_the_config():
            if self._has_timestamps:
                sound = self.preparation.read(path)
                if whisper.is_timed(self._config, self.preparation.processor, sound):
                    return whisper.transcript(
                        self.model, self.preparation.processor, self.tokenizer, sound
                    )
            return self._generated(path)

    def _generated(self, path: Path) -> Reference:
        inputs = self.preparation.tensors(path)
        prompt = [] if self._start else inputs["input_ids"][0].tolist()
        given = len(self._start or prompt)
        count = min(_CHECKED_TOKENS, self.limit - given if self.limit else _CHECKED_TOKENS)

        def generate(**settings: Any) -> Any:
            usual = {"max_new_tokens": count, "do_sample": False, "return_dict_in_generate": True}
            return self.model.generate(**inputs, **usual | settings)

        stopping = {"stop_strings": self._stop_strings, "tokenizer": self.tokenizer}
        tokens = generate(**stopping if self._stop_strings else {}).sequences[0, given:].tolist()
        before, whole = (self._decoded(ids) for ids in (prompt, prompt + tokens))
        text = whole[len(before) :]
        ends = [text.find(stop) for stop in self._stop_strings if stop in text]
        answer = {"text": text[: min(ends, default=None)], "tokens": tokens}
        reference = self.preparation.reference(path, answer)
        has_stopped = ends or tokens[-1] in _as_list(self._config.eos_token_id)
        if has_stopped or len(tokens) < count:
            unstopped = generate(min_new_tokens=count).sequences[0, given:].tolist()
            reference = replace(reference, unstopped_tokens=unstopped)
        if self._config.do_sample:
            outputs = {"output_logits": True, "output_scores": True}
            drawn = generate(do_sample=True, **outputs, max_new_tokens=count)
            draws = [
                (drawn.sequences[0, : given + n].numpy(), raw[0].numpy(), own[0].softmax(0).numpy())
                for n, (raw, own) in enumerate(zip(drawn.logits, drawn.scores, strict=True))
            ]
            reference = replace(reference, draws=draws[:_CHECKED_DRAWS])
        return replace(reference, max_new_tokens=count)

    @contextmanager
    def _following_the_config(self) -> Iterator[None]:
        """Give the model the config that the step follows. A keyword cannot switch all off."""
        own, self.model.generation_config = self.model.generation_config, copy.copy(self._config)
        self.model.generation_config.stop_strings = None
        try:
            yield
        finally:
            self.model.generation_config = own

    def _decoded(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    @cached_property
    def _detokenize(self) -> Step:
        step = detokenize_step(self.tokenizer)
        return step | {"tokenizer": ""} if self._has("tokenize") and "tokenizer" in step else step

    def _has(self, kind: str) -> bool:
        return any(step["kind"] == kind for step in self.preparation.steps)

    @property
    def _has_timestamps(self) -> bool:
        return bool(self.preparation.steps[0].get("window"))

    @property
    def _stop_strings(self) -> list[str]:
        given = self._config.stop_strings or []
        return [given] if isinstance(given, str) else list(given)

    @property
    def _lengths(self) -> dict[str, int]:
        config = self._config
        lengths = {"min_new_tokens": config.min_new_tokens or 0}
        if config.min_new_tokens is None:
            lengths["min_total"] = config.min_length or 0
        if most := self.options.max_new_tokens or config.max_new_tokens:
            return lengths | {"max_new_tokens": most}
        if most := config.max_length:
            # Whisper alone does not count its start tokens.
            is_total = not whisper.is_whisper(config)
            return lengths | {"max_new_tokens": most, "max_total": most if is_total else 0}
        usual = _ANSWER_TOKENS if self._start else _CONTINUATION_TOKENS
        return lengths | {"max_new_tokens": _CHAT_TOKENS if self._has("chat_template") else usual}

    @property
    def _restart_after(self) -> int:
        """The length past which Phi-3 and its kin drop their cache for other positions, or 0."""
        has_own_steps = "prepare_inputs_for_generation" in vars(type(self.model))
        length = getattr(self.model.config, "original_max_position_embeddings", 0)
        return length if has_own_steps and not self._start else 0

    @cached_property
    def _config(self) -> Any:
        """The model's generation config, without what the step does not follow."""
        config = copy.deepcopy(self.model.generation_config)
        vars(config).update(self._switched_off)
        # Whisper samples only by a keyword of the call.
        if whisper.is_whisper(config) or config.temperature == 0:
            config.do_sample, config.temperature = False, None
        return config

    @cached_property
    def _switched_off(self) -> dict[str, Any]:
        config, neutral = self.model.generation_config, dict(_NOT_FOLLOWED)
        if (config.num_beams or 1) > 1:
            neutral["do_sample"] = False
        if self._has("missing") or self._detokenize["kind"] == "missing" or self._has_timestamps:
            neutral["stop_strings"] = None
        if not self._has_timestamps:
            neutral["return_timestamps"] = False
        return {k: v for k, v in neutral.items() if getattr(config, k, None) not in (None, v)}

    @cached_property
    def _start(self) -> list[list[int]]:
        """The tokens that may stand at each of the decoder's first positions."""
        if not self.model.config.is_encoder_decoder:
            return []
        config = self.model.generation_config
        first = config.decoder_start_token_id
        start = [[config.bos_token_id if first is None else first]]
        return start + whisper.further_start(config) if whisper.is_whisper(config) else start


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else np.ravel(tokens).tolist()
