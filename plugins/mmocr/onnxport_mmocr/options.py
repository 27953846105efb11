"""The plugin's options, with those of the SDMGR script that it replaces."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

import onnxport
from onnxport import Flag


class Options(onnxport.Options):
    HELP_EXAMPLE = "--config crnn_mini-vgg_5e_mj --weights best.pth"
    LEGACY_FLAGS = ("--checkpoint", "--prep-dir", "--onnx", "--opset-version")
    aliases: ClassVar[dict[str, str]] = {
        "--checkpoint": "weights",
        "--onnx": "output",
        "--opset-version": "opset",
    }

    config: Path = Field(description="A 1.x or 0.x config, or the name of one that MMOCR ships.")
    cfg_options: Annotated[list[str], Flag("many")] = Field(
        [], description="KEY=VALUE pairs that override the config."
    )
    opset: int = Field(12, ge=7)
    size: Annotated[list[Annotated[int, Field(ge=1)]], Flag("many")] = Field(
        [], min_length=2, max_length=2, description="Height and width, in place of the config's."
    )
    with_preprocessing: bool = Field(
        False, description="Take pixels from 0 to 255, and normalize in the graph."
    )
    weights_version: Literal["0.x", "1.x"] | None = Field(
        None, description="The MMOCR that trained a recognizer, if its checkpoint does not say."
    )
    prep_dir: Path | None = Field(
        None, description="SDMGR: documents in relations/, texts/ and mask/, for the old interface."
    )

    @model_validator(mode="before")
    @classmethod
    def _documents_are_samples(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "prep_dir" in values:
            return {"samples": values["prep_dir"], **values}
        return values
