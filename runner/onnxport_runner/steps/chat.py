"""From messages to the prompt of a chat model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from ..control_tokens import marked
from ..data import Data, Message
from ..errors import BadFile, BadModel
from ..step import Step, adjustable
from ..templates import render

_DEFAULT, _FOR_TOOLS = "default", "tool_use"
_END = "\ufdd2 "
"""Shows where the template puts the end of a message, and whether it trims that."""
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, kw_only=True)
class ChatTemplate(Step):
    """Writes a text as a user's message, or a list of messages, in the model's chat format."""

    kind: ClassVar[str] = "chat_template"

    templates: dict[str, str]
    """Jinja templates by name."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """Variables of the templates, such as `bos_token`."""
    control_tokens: dict[str, list[str]] = field(default_factory=dict)
    """For each template, the tokens that a message can only spell as plain words."""
    system: str | None = field(default=None, metadata=adjustable("the system's message"))
    raw: bool = field(
        default=False, metadata=adjustable("take a text as the bare prompt, without the template")
    )
    template: str = field(
        default="", metadata=adjustable("the name of a chat template, if the model has several")
    )
    template_variables: dict[str, Any] = field(
        default_factory=dict,
        metadata=adjustable('more for the chat template, such as {"enable_thinking": false}'),
    )

    def adjusted(self, given: Mapping[str, Any]) -> Self:
        step = super().adjusted(given)
        if step.raw and (step.system is not None or step.template or step.template_variables):
            raise BadModel("--raw leaves out the template, and so --system and its other settings.")
        if step.template and step.template not in step.templates:
            raise BadModel(f"There is no template {step.template}. {self._choice}.")
        return step

    def apply(self, data: Data) -> None:
        if self.raw and not data.messages:
            return
        if len(data.text) > 1:
            raise BadFile("a chat model takes one text, and no pair")
        if (name := self._name) not in self.templates:
            raise BadFile(f"the model has no template {name}. {self._choice}, or give --raw")
        data.messages = self._completed(
            data.messages or [{"role": "user", "content": data.text[0]}]
        )
        given = self.template_variables | {"messages": data.messages}
        variables = {"tools": None, "documents": None, **self.special_tokens}
        variables |= marked(given, self.control_tokens.get(name, ()))
        data.text = (_prompt(self.templates[name], variables),)

    @property
    def _name(self) -> str:
        has_tools = self.template_variables.get("tools") is not None
        usual = _FOR_TOOLS if has_tools and _FOR_TOOLS in self.templates else _DEFAULT
        return self.template or usual

    @property
    def _choice(self) -> str:
        return f"Choose with --template: {', '.join(self.templates)}"

    def _completed(self, messages: list[Message]) -> list[Message]:
        if self.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return list(map(_as_templates_expect, messages))


def _as_templates_expect(message: Message) -> Message:
    """Drop the keys without a value, and give a model's thoughts under each of their names."""
    message = {key: value for key, value in message.items() if value is not None}
    for thoughts in [message[key] for key in _THOUGHTS if key in message][:1]:
        return {"thinking": thoughts} | message | {"reasoning_content": thoughts}
    return message


def _prompt(template: str, variables: dict[str, Any]) -> str:
    """Return the text that the model is to continue: a new turn, or the assistant's last."""
    *earlier, last = variables["messages"]
    if last["role"] != "assistant":
        return render(template, {"add_generation_prompt": True} | variables)
    if not isinstance(last.get("content"), str):
        raise BadFile("the last message is the assistant's, and has no text to continue")
    messages = [*earlier, last | {"content": last["content"] + _END}]
    text = render(template, variables | {"messages": messages, "add_generation_prompt": False})
    before, end, after = text.rpartition(_END[0])
    if not end:
        raise BadFile("the chat template leaves out the last message. End with one of the user")
    return before if after.startswith(_END[1]) else before.rstrip()
