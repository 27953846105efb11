"""Generating models as modules whose cache, or recurrent state, is plain inputs and outputs."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

Layers = list[dict[str, Tensor]]
"""For each layer its `key` and `value`, as [batch, heads, tokens, features]."""


def _as_cache(layers: Layers) -> DynamicCache:
    """It keeps every token, also for a sliding window, which the mask then applies."""
    cache = DynamicCache()
    for index, layer in enumerate(layers):
        # `update` would copy each tensor on every call.
        cache.update(layer["key"][:, :, :0], layer["value"][:, :, :0], index)
        held: Any = cache.layers[index]
        held.keys, held.values = layer["key"], layer["value"]
    return cache


def _as_layers(cache: Any) -> Layers:
    return [{"key": layer.keys, "value": layer.values} for layer in cache.layers]


def _takes(model: nn.Module, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def _logits(model: nn.Module, cache: Any, **inputs: Any) -> Tensor:
    """Those of the next token."""
    inputs |= {"logits_to_keep": 1} if _takes(model, "logits_to_keep") else {}
    return _all_logits(model, cache, **inputs)[:, -1]


def _all_logits(model: nn.Module, cache: Any, **inputs: Any) -> Tensor:
    # The models differ in what they call it.
    inputs["past_key_values" if _takes(model, "past_key_values") else "cache"] = cache
    return model(**inputs, use_cache=True, return_dict=True).logits


class CausalDecoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, past_mask: Tensor, past: Layers
    ) -> tuple[Tensor, Layers]:
        cache, mask = _as_cache(past), torch.cat([past_mask, attention_mask], 1)
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        if _takes(self.model, "position_ids"):
            positions = past_mask.sum(1, keepdim=True) + attention_mask.cumsum(1) - 1
            inputs["position_ids"] = positions * attention_mask
        return _logits(self.model, cache, **inputs), _as_layers(cache)


class HubCausalDecoder(nn.Module):
    """A causal model as the hub's clients call it: their mask covers the cache too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.takes_positions = model, _takes(model, "position_ids")

    def forward(self, past_key_values: Layers, **inputs: Tensor) -> tuple[Tensor, Layers]:
        cache = _as_cache(past_key_values)
        return _all_logits(self.model, cache, **inputs), _as_layers(cache)


class RecurrentDecoder(nn.Module):
    """A model such as Mamba, whose layers each keep a `conv` and a `recurrent` state.

    It takes one token at a time, since the library's scan over several forgets the state.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, past: Layers
    ) -> tuple[Tensor, Layers]:
        states = [state for layer in past for state in (layer["conv"], layer["recurrent"])]
        hidden = states[0].new_zeros(input_ids.shape[0], self.model.config.hidden_size)
        for index in range(input_ids.shape[1]):
            hidden, states = self._step(input_ids[:, index], attention_mask[:, index], states)
        pairs = zip(states[::2], states[1::2], strict=True)
        present = [{"conv": conv, "recurrent": recurrent} for conv, recurrent in pairs]
        return self.model.get_output_embeddings()(hidden), present

    def empty_state(self) -> Layers:
        cache = self.model(torch.zeros(1, 1, dtype=torch.int64), use_cache=True).cache
        return [
            {"conv": layer.conv_states[0] * 0, "recurrent": layer.recurrent_states[0] * 0}
            for layer in cache.layers
        ]

    def _step(
        self, token: Tensor, mask: Tensor, states: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        cache = DynamicCache(config=self.model.config)
        layers: list[Any] = cache.layers
        for layer, conv, recurrent in zip(layers, states[::2], states[1::2], strict=True):
            # The model writes into these.
            layer.conv_states[0], layer.recurrent_states[0] = conv.clone(), recurrent.clone()
            layer.is_conv_states_initialized[0] = layer.is_recurrent_states_initialized[0] = True
            layer.has_previous_state[0] = True
        inputs = {"attention_mask": mask[:, None], "cache": cache, "use_cache": True}
        hidden = self.model.base_model(token[:, None], **inputs)[0][:, 0]
        return hidden, [s[0] for each in layers for s in (each.conv_states, each.recurrent_states)]


class Encoder(nn.Module):
    """Gives the keys and values of the decoder's cross-attention, so that they are made once."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> Layers:
        return _cross_attention_cache(self.model, next(iter(inputs.values())), inputs)


def _cross_attention_cache(model: Any, rows: Tensor, inputs: dict[str, Any]) -> Layers:
    """Return the keys and values of the cross-attention, for a batch as large as `rows`.

    Only the decoder knows how to make them, so it runs on one token. The rest of its work leads to
    no output, and is not in the file.
    """
    cache, decoder = EncoderDecoderCache(DynamicCache(), DynamicCache()), model.get_decoder()
    start = torch.zeros_like(rows.flatten(1)[:, :1], dtype=torch.int64)

    def without_query(module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Blank the query, whose batch size would otherwise keep all its work in the graph."""
        blank = start[:, :, None].float().expand(-1, -1, decoder.config.hidden_size)
        return ((blank, *given[1:]), named) if given else ((), named | {"hidden_states": blank})

    with ExitStack() as hooks:
        for module in filter(_attends_to_the_encoder, decoder.modules()):
            hooks.enter_context(module.register_forward_pre_hook(without_query, with_kwargs=True))
        _logits(model, cache, decoder_input_ids=start, **inputs)
    return _as_layers(cache.cross_attention_cache)


def _attends_to_the_encoder(module: nn.Module) -> bool:
    sources = ("key_value_states", "encoder_hidden_states")
    return _takes(module, "hidden_states") and any(_takes(module, name) for name in sources)


class Decoder(nn.Module):
    def __init__(self, model: nn.Module, encoder_width: int) -> None:
        super().__init__()
        self.model, self.encoder_width = model, encoder_width

    def forward(
        self,
        decoder_input_ids: Tensor,
        cross: Layers,
        past: Layers,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Layers]:
        cache = EncoderDecoderCache(_as_cache(past), _as_cache(cross))
        keys = cross[0]["key"]
        # With those keys and values at hand, only the shape of the encoder's output is read.
        encoded: Any = keys[:, 0, :, :1].expand(-1, -1, self.encoder_width)
        inputs: dict[str, Any] = (
            {} if attention_mask is None else {"attention_mask": attention_mask}
        )
        inputs["encoder_outputs"] = BaseModelOutput(encoded)
        logits = _logits(self.model, cache, decoder_input_ids=decoder_input_ids, **inputs)
        return logits, _as_layers(cache.self_attention_cache)


class HubEncoder(nn.Module):
    """Gives the encoder's states, and then what the decoder takes under the decoder's own names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> list[Tensor]:
        states = self.model.get_encoder()(**inputs, return_dict=True).last_hidden_state
        return [states, states, *([inputs["attention_mask"]] if "attention_mask" in inputs else [])]


class HubDecoder(nn.Module):
    """The decoder of an encoder as the hub's clients call it, with the encoder's states each time.

    The cross-attention's cache is empty at first, and whole afterwards. Only the states that it
    lacks become keys and values, so one graph without a branch serves both calls. The last state
    always does, since an attention cannot run on none.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: Tensor,
        encoder_hidden_states: Tensor,
        past_key_values: list[dict[str, dict[str, Tensor]]],
        encoder_attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Layers, Layers]:
        states: Any = encoder_hidden_states
        cross = self._completed([layer["encoder"] for layer in past_key_values], states)
        past = _as_cache([layer["decoder"] for layer in past_key_values])
        inputs = {"decoder_input_ids": input_ids, "encoder_outputs": BaseModelOutput(states)}
        if encoder_attention_mask is not None:
            inputs["attention_mask"] = encoder_attention_mask
        logits = _all_logits(self.model, EncoderDecoderCache(past, _as_cache(cross)), **inputs)
        return logits, _as_layers(past), cross

    def _completed(self, cached: Layers, states: Tensor) -> Layers:
        all_but_last = states.shape[1] - 1
        known = [{name: t[:, :, :all_but_last] for name, t in layer.items()} for layer in cached]
        lacking: Any = states[:, known[0]["key"].shape[2] :]
        inputs = {"encoder_outputs": BaseModelOutput(lacking)}
        made = _cross_attention_cache(self.model, states[:, 0], inputs)
        return [
            {name: torch.cat([old[name], new[name]], 2) for name in old}
            for old, new in zip(known, made, strict=True)
        ]
