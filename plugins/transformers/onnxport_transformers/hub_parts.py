"""Gives a part the inputs and outputs that the clients of the Hugging Face hub expect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxport import Axis, Input, InputError, Inputs, notice
from onnxport_transformers import decoders, heads, sentences
from onnxport_transformers.part import BATCH, Part
from onnxport_transformers.source import Source

_BATCH_SIZE = replace(BATCH, name="batch_size")
"""transformers.js makes the first, empty cache by this name, and takes any other axis for 0."""
_USUAL_OUTPUTS = {"logits", "pred_boxes", "start_logits", "end_logits"}
_CACHED = ("key", "value")


class WithInnerOutputs(nn.Module):
    """Gives outputs of a module inside another, and then the outer one's own."""

    def __init__(self, outer: nn.Module, inner: nn.Module, keys: Sequence[str]) -> None:
        super().__init__()
        self.outer, self.keys = outer, keys
        self.inner_name = next(name for name, module in outer.named_modules() if module is inner)

    def forward(self, **inputs: Tensor) -> list[Tensor]:
        seen: list[Tensor] = []

        def keep(module: nn.Module, given: Any, outputs: Any) -> None:
            seen.extend(outputs[key] for key in self.keys)

        with self.outer.get_submodule(self.inner_name).register_forward_hook(keep):
            own = self.outer(**inputs)
        return [*seen, own]


def for_the_hub(source: Source, part: Part) -> Part:
    """Return the part with the hub's interface, and with steps that give the same answer."""
    module = part.module
    if isinstance(module, decoders.CausalDecoder):
        return _causal(part, module)
    if isinstance(module, decoders.Encoder):
        return _encoder(part, module)
    if isinstance(module, decoders.Decoder):
        return _decoder(part, module)
    if isinstance(module, sentences.Embedding):
        return _embedder(part, module)
    if isinstance(module, sentences.Scores):
        return _reranker(source, part, module)
    if isinstance(module, heads.ImageEncoder) and not hasattr(module.model, "get_image_features"):
        return _image_embedder(part, module)
    if _USUAL_OUTPUTS.issuperset(part.outputs):
        return part
    raise _no_interface(source)


def _no_interface(source: Source) -> InputError:
    kind = (source.config.architectures or [source.config.model_type])[0]
    return InputError(
        f"--layout hub has no inputs and outputs for this use of a {kind}.",
        "Drop --layout, and run the file with onnxport-predict or ONNX Runtime.",
    )


def _embedder(part: Part, module: sentences.Embedding) -> Part:
    """Put the tokens' states first, which the clients pool. fastembed reads the first output."""
    body, *rest = module.model
    if others := {type(each).__name__ for each in rest} - {"Pooling", "Normalize"}:
        notice(
            f"Pooling last_hidden_state leaves out the model's {', '.join(sorted(others))}. In "
            "transformers.js and fastembed, read the output sentence_embedding."
        )
    both = WithInnerOutputs(module, body, ["token_embeddings"])
    return _answering_from_last(part, both, ["last_hidden_state", "sentence_embedding"])


def _reranker(source: Source, part: Part, module: Any) -> Part:
    """Give the scores before their activation as `logits`, since the client applies that."""
    body, *rest = module.model
    if rest:
        raise _no_interface(source)
    if "logits" in part.outputs:
        return part
    both = WithInnerOutputs(module, body, ["scores"])
    return _answering_from_last(part, both, ["logits", *part.outputs])


def _image_embedder(part: Part, module: heads.ImageEncoder) -> Part:
    shape = part.inputs.inputs["pixel_values"].shape
    image = torch.zeros([size.size if isinstance(size, Axis) else size for size in shape])
    with torch.no_grad():
        outputs = module.model(pixel_values=image, return_dict=True)
    keys = [key for key in ("last_hidden_state", "pooler_output") if key in outputs]
    both = WithInnerOutputs(module, module.model, keys)
    return _answering_from_last(part, both, [*keys, *part.outputs])


def _answering_from_last(part: Part, module: nn.Module, outputs: list[str]) -> Part:
    last = {"output": len(outputs) - 1}
    steps = [step | last if step["kind"] == "run" else step for step in part.steps]
    return replace(part, module=module, outputs=outputs, steps=steps)


def _causal(part: Part, plain: decoders.CausalDecoder) -> Part:
    module, given = decoders.HubCausalDecoder(plain.model), _with_batch_size(part.inputs.inputs)
    (batch, tokens), past = given["input_ids"].shape, given["past_mask"].shape[1]
    inputs = {
        "input_ids": given["input_ids"],
        "attention_mask": Input((batch, past + tokens), "int64", range=(0, 1)),
    }
    if module.takes_positions:
        known = tokens.max and (0, tokens.max - 1)
        inputs["position_ids"] = Input((batch, tokens), "int64", range=known)
    described = Inputs(inputs | {"past_key_values": given["past"]}, sampler=_padded_on_the_left)
    return replace(part, module=module, inputs=described)


def _padded_on_the_left(drawn: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Pad all rows but one, and count the positions of each from a start of its own.

    The clients differ in that start, and in what they give to padding. So a file must not pass
    that works the positions out from the mask.
    """
    (rows, total), new = drawn["attention_mask"].shape, drawn["input_ids"].shape[1]
    padding = rng.integers(0, total, (rows, 1))
    padding[rng.integers(rows)] = 0
    positions = np.arange(total) - rng.integers(0, padding, endpoint=True)
    made = {"attention_mask": np.arange(total) >= padding}
    made["position_ids"] = positions.clip(0)[:, total - new :]
    return {name: values for name, values in made.items() if name in drawn}


def _encoder(part: Part, plain: decoders.Encoder) -> Part:
    """Give the encoder's states, also under the decoder's names, since a part is fed by name."""
    inputs = _with_batch_size(part.inputs.inputs)
    outputs = ["last_hidden_state", "encoder_hidden_states"]
    outputs += ["encoder_attention_mask"] * ("attention_mask" in inputs)
    described = replace(part.inputs, inputs=inputs)
    return replace(part, module=decoders.HubEncoder(plain.model), inputs=described, outputs=outputs)


def _decoder(part: Part, plain: decoders.Decoder) -> Part:
    given = _with_batch_size(part.inputs.inputs)
    batch, _, encoded, _ = given["cross"][0]["key"].shape
    cached = Axis(
        "encoder_past", 2, min=0, max=encoded.max if isinstance(encoded, Axis) else encoded
    )
    inputs = {
        "input_ids": given["decoder_input_ids"],
        "encoder_hidden_states": Input((batch, encoded, plain.encoder_width)),
    }
    if "attention_mask" in given:
        inputs["encoder_attention_mask"] = given["attention_mask"]
    inputs["past_key_values"] = [
        {"decoder": own, "encoder": {name: _of_length(cross[name], cached) for name in _CACHED}}
        for own, cross in zip(given["past"], given["cross"], strict=True)
    ]
    outputs: dict[str, dict[int, str]] = {"logits": {}}
    for side, axes in (("decoder", {2: "total"}), ("encoder", {})):
        for layer in range(len(given["past"])):
            outputs |= {f"present.{layer}.{side}.{name}": axes for name in _CACHED}
    module = decoders.HubDecoder(plain.model)
    return replace(part, module=module, inputs=Inputs(inputs), outputs=outputs)


def _of_length(cache: Input, tokens: Axis) -> Input:
    batch, heads, _, features = cache.shape
    return replace(cache, shape=(batch, heads, tokens, features))


def _with_batch_size(described: Any) -> Any:
    """Rename the batch axis of each input, however deep it is nested."""
    if isinstance(described, Input):
        shape = [_BATCH_SIZE if size == BATCH else size for size in described.shape]
        return replace(described, shape=shape)
    if isinstance(described, list):
        return list(map(_with_batch_size, described))
    return {name: _with_batch_size(inner) for name, inner in described.items()}
