"""The plugin's options."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

import onnxport

TaskName = Literal[
    "sentence-embedding",
    "text-classification",
    "token-classification",
    "question-answering",
    "zero-shot-classification",
    "text-generation",
    "text2text-generation",
    "image-classification",
    "image-feature-extraction",
    "object-detection",
    "image-to-text",
    "automatic-speech-recognition",
]


class Options(onnxport.Options):
    HELP_EXAMPLE = "--model sentence-transformers/all-MiniLM-L6-v2"

    model: str = Field(min_length=1, description="A name on the Hugging Face hub, or a folder.")
    layout: Literal["plain", "hub"] = Field(
        "plain",
        description="hub writes a folder for transformers.js, sentence-transformers and fastembed.",
    )
    revision: str | None = Field(None, description="Its branch, tag or commit on the hub.")
    task: TaskName | None = Field(None, description="If the config does not say.")
    processor: str | None = Field(
        None, description="The name or folder of its tokenizer or processor, if it has none."
    )
    trust_remote_code: bool = Field(False, description="Run the code that comes with the model.")
    max_new_tokens: int | None = Field(None, ge=1, description="The most tokens to generate.")
    prompt_name: str | None = Field(None, description="The default of an embedder's prompts.")

    @model_validator(mode="after")
    def _weights_come_with_the_model(self) -> Self:
        if self.weights or self.random_weights:
            raise ValueError(
                "The weights are those of --model. Write others into a folder with "
                "save_pretrained, and name that."
            )
        return self
