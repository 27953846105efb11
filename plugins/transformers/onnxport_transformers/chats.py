"""A tokenizer's chat template as a step, and what transformers makes of the same messages."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxport import InputError, apply_steps, notice
from onnxport_transformers.part import Preparation, Step

_READ: Step = {"kind": "read_text", "takes_messages": True}
_TOOLS: Step = {"template_variables": {"tools": [], "documents": []}}
"""The templates beside the usual one are for these, and may fail without them."""


def with_chat_template(preparation: Preparation) -> Preparation:
    """Return the preparation that takes a text as a user's message, if the model has a template."""
    tokenizer, tokenize = preparation.processor, preparation.steps[-1]
    if not (given := tokenizer.chat_template):
        return preparation
    templates = dict(given) if isinstance(given, dict) else {"default": given}
    usual = "default" if "default" in templates else next(iter(templates))
    step = {
        "kind": "chat_template",
        "source": "apply_chat_template",
        "templates": templates,
        "template": "" if usual == "default" else usual,
        "special_tokens": {k: str(v) for k, v in tokenizer.special_tokens_map.items()},
    }
    if reason := _why_unusable(step | {"template": usual}, tokenize):
        notice(f"The runner leaves out the chat template, and takes a bare prompt. {reason}.")
        left_out = {"kind": "left_out", "name": "the chat template"}
        return replace(preparation, steps=[*preparation.steps[:-1], left_out, tokenize])
    usable = {
        name: source
        for name, source in templates.items()
        if name == usual or not _why_unusable(step | {"template": name} | _TOOLS, tokenize)
    }
    if others := ", ".join(sorted(templates.keys() - usable.keys())):
        notice(f"The runner leaves out the chat templates that fail on a message: {others}.")
    controls = {name: list(tokenizer._get_control_tokens(own)) for name, own in usable.items()}

    def process(raw: list[Any]) -> Any:
        messages = raw if isinstance(raw[0], dict) else [{"role": "user", "content": raw[0]}]
        is_begun = messages[-1]["role"] == "assistant"
        return tokenizer.apply_chat_template(
            messages,
            chat_template=templates[usual],
            add_generation_prompt=not is_begun,
            continue_final_message=is_begun,
            sanitize_control_tokens=True,
            return_tensors="pt",
            tokenizer_kwargs={"return_attention_mask": True},
        )

    step |= {"templates": usable, "control_tokens": controls}
    return replace(preparation, steps=[_READ, step, tokenize], process=process)


def _why_unusable(step: Step, tokenize: Step) -> str:
    """Try the template within the runner's limits, before transformers runs it without any."""
    if tokenize["kind"] == "missing":
        return "It needs the tokenizer"
    message: Any = "Hi"
    try:
        apply_steps([_READ, step], message)
    except InputError as error:
        return f"On a short message, {error.message.rpartition('template): ')[2].rstrip('.')}"
    return ""
