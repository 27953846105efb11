"""The named prompts of an embedding model, such as one for queries and one for documents."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from ..data import Data
from ..step import Step, adjustable

_MOST_LISTED = 12


@dataclass(frozen=True, kw_only=True)
class AddPrompt(Step):
    """Puts one of the model's named prompts before the text."""

    kind: ClassVar[str] = "add_prompt"

    names: list[str]
    """An empty name stands for no prompt."""
    prompts: list[str]
    """One for each name."""
    prompt_name: str = field(
        default="", metadata=adjustable("an embedding model's prompt, such as query; '' for none")
    )
    refused: list[str] = field(default_factory=list)
    """The names of prompts that are not as long as the one that the network's pooling skips."""

    def __post_init__(self) -> None:
        if len(self.names) != len(self.prompts):
            raise ValueError("does not have a prompt for each name")
        if self.prompt_name in self.refused:
            raise ValueError(
                f"cannot use the prompt {self.prompt_name!r}, since the file's pooling skips "
                f"another number of tokens. Export a file with --prompt-name {self.prompt_name!r}"
            )
        if self.prompt_name not in self.names:
            listed = ", ".join(map(repr, self.names[:_MOST_LISTED]))
            more = ", ..." * (len(self.names) > _MOST_LISTED)
            raise ValueError(f"has no prompt {self.prompt_name!r}. Choose from {listed}{more}")

    def apply(self, data: Data) -> None:
        prompt = self.prompts[self.names.index(self.prompt_name)]
        data.text = (prompt + data.text[0], *data.text[1:])
