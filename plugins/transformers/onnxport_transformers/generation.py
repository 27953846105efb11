"""The tasks that generate text: their parts, and the inputs of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxport import Axis, ExportError, Input, Inputs, Pixels
from onnxport_transformers import texts
from onnxport_transformers.chats import with_chat_template
from onnxport_transformers.decoders import CausalDecoder, Decoder, Encoder, Layers, RecurrentDecoder
from onnxport_transformers.generation_config import Generation
from onnxport_transformers.part import BATCH, Part, Preparation, Step
from onnxport_transformers.source import Source

_TRIAL_TOKENS = torch.tensor([[5, 9, 7, 11]])
_SAME_LOGITS = 1e-3
"""Of the largest. A cache that is not read moves them far more."""


def causal(source: Source, model: Any, preparation: Preparation) -> Part:
    limit, ids = texts.position_limit(model), preparation.inputs["input_ids"]
    given = {"input_ids": ids, "attention_mask": Input(ids.shape, "int64", range=(0, 1))}
    is_recurrent = set(getattr(model.config, "layer_types", None) or ()) == {"linear_attention"}
    with _cache_required(source):
        mask = torch.ones_like(_TRIAL_TOKENS)
        logits = model(_TRIAL_TOKENS, attention_mask=mask, use_cache=False).logits
        module, past, outputs = (_recurrent if is_recurrent else _attending)(model, logits)
    preparation = with_chat_template(replace(preparation, inputs=given))
    generation = Generation(model, preparation, preparation.processor, limit, source.options)
    described = Inputs(given | past, sampler=_padded_on_the_left)
    steps = [*preparation.steps, *generation.steps]
    return Part(module, described, outputs, steps, generation.infer, "top1")


def _attending(model: Any, logits: Tensor) -> tuple[nn.Module, dict[str, Any], Any]:
    """Return the module of a causal model, with the inputs of its cache and its outputs."""
    module, ones = CausalDecoder(model), torch.ones_like

    def step(tokens: Tensor, past: Layers) -> tuple[Tensor, Layers]:
        seen = _TRIAL_TOKENS[:, : past[0]["key"].shape[2] if past else 0]
        return module(tokens, ones(tokens), ones(seen), past)

    layers, past = _cache_after_two_steps(step, logits), _past_axis(texts.position_limit(model))
    mask = Input((BATCH, past), "int64", range=(0, 1))
    return module, {"past_mask": mask, "past": _described(layers, past)}, _decoder_outputs(layers)


def _recurrent(model: Any, logits: Tensor) -> tuple[nn.Module, dict[str, Any], Any]:
    """Return the same for a model whose state has one size."""
    module = RecurrentDecoder(model)

    def step(tokens: Tensor, past: Layers) -> tuple[Tensor, Layers]:
        return module(tokens, torch.ones_like(tokens), past or module.empty_state())

    layers = _cache_after_two_steps(step, logits)
    past = [{name: Input((BATCH, *t.shape[1:])) for name, t in layer.items()} for layer in layers]
    return module, {"past": past}, ["logits", *_names("present", layers)]


def encoder(source: Source, model: Any, preparation: Preparation) -> Part:
    module = Encoder(model)
    with _cache_required(source):
        names = _names("cross", module(**preparation.example))
    steps = [*preparation.steps, {"kind": "run", "inputs": preparation.step_inputs}]
    return Part(module, Inputs(preparation.inputs), names, steps)


def decoder(source: Source, model: Any, preparation: Preparation) -> Part:
    example = preparation.example
    masks = {name: example[name] for name in ("attention_mask",) if name in example}
    with _cache_required(source):
        whole = model(**example, decoder_input_ids=_TRIAL_TOKENS, use_cache=False)
        module = Decoder(model, whole.encoder_last_hidden_state.shape[-1])
        cross = Encoder(model)(**example)
        layers = _cache_after_two_steps(
            lambda tokens, past: module(tokens, cross, past, **masks), whole.logits
        )
    limit, encoded = texts.position_limit(model.get_decoder()), cross[0]["key"].shape[2]
    first, *_ = preparation.inputs.values()
    if masks:
        encoded = first.shape[1]
    elif any(isinstance(size, Axis) for size in first.shape[1:]):
        encoded = Axis("frames", encoded)
    tokens = Axis("new_tokens", 3, max=limit)
    inputs = {
        "decoder_input_ids": Input((BATCH, tokens), "int64", range=(0, whole.logits.shape[-1] - 1)),
        **{name: preparation.inputs[name] for name in masks},
        "cross": _described(cross, encoded),
        "past": _described(layers, _past_axis(limit)),
    }
    tokenizer = preparation.processor if masks else texts.load_tokenizer(source)
    generation = Generation(model, preparation, tokenizer, limit, source.options)
    steps = [*preparation.steps, *_scaling_steps(first.pixels), *generation.steps]
    return Part(module, Inputs(inputs), _decoder_outputs(layers), steps, generation.infer, "top1")


def _scaling_steps(pixels: Pixels | None) -> list[Step]:
    """The core adds these to a part that takes the image itself, which the decoder does not."""
    if pixels is None:
        return []
    return [
        *[{"kind": "reverse"}] * pixels.bgr,
        {"kind": "move_axis", "axis": -1, "to": 1},
        {"kind": "normalize", "mean": pixels.mean, "std": pixels.std},
    ]


@contextmanager
def _cache_required(source: Source) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ExportError(
            f"A model of the type {source.config.model_type} does not work with a cache of only "
            f"keys and values, or of only recurrent states: {reason}",
            "Export it without a cache, with --plugin generic.",
        ) from error


def _cache_after_two_steps(
    step: Callable[[Tensor, Layers], tuple[Tensor, Layers]], expected: Tensor
) -> Layers:
    """The file is compared with the module, so the module is first held to the model itself."""
    _, past = step(_TRIAL_TOKENS[:, :2], [])
    if not past or any(tensor is None for layer in past for tensor in layer.values()):
        raise ValueError("it leaves the cache empty")
    logits, present = step(_TRIAL_TOKENS[:, 2:], past)
    if (logits - expected[:, -1]).abs().max() > _SAME_LOGITS * expected.abs().max():
        raise ValueError("with the cache, its logits are others than without")
    return present


def _past_axis(limit: int | None) -> Axis:
    return Axis("past", 5, min=0, max=limit and limit - 1)


def _described(layers: Layers, tokens: Any) -> list[dict[str, Input]]:
    return [
        {name: Input((BATCH, t.shape[1], tokens, t.shape[3])) for name, t in layer.items()}
        for layer in layers
    ]


def _names(prefix: str, layers: Layers) -> list[str]:
    return [f"{prefix}.{index}.{name}" for index, layer in enumerate(layers) for name in layer]


def _decoder_outputs(layers: Layers) -> dict[str, dict[int, str]]:
    return {"logits": {}} | {name: {2: "total"} for name in _names("present", layers)}


def _padded_on_the_left(drawn: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    rows, new = drawn["attention_mask"].shape
    past = drawn["past_mask"].shape[1] if "past_mask" in drawn else 0
    total = past + new
    padding = rng.integers(0, total, (rows, 1))
    padding[rng.integers(rows)] = 0
    mask = np.arange(total) >= padding
    masks = {"past_mask": mask[:, :past], "attention_mask": mask[:, past:]}
    return {name: values for name, values in masks.items() if name in drawn}
