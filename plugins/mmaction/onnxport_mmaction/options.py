"""The plugin's options, with those of the script that it replaces."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

import onnxport
from onnxport import Flag


class Options(onnxport.Options):
    HELP_EXAMPLE = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb best.pth"
    LEGACY_FLAGS = ("--output-file", "--opset-version", "--is-localizer", "--show")
    aliases: ClassVar[dict[str, str]] = {"--output-file": "output", "--opset-version": "opset"}

    config: Annotated[Path, Flag("positional")] = Field(
        description="A 1.x or 0.x config, or the name of one that MMAction2 ships."
    )
    checkpoint: Annotated[Path | None, Flag("positional")] = Field(None, description="Its weights.")
    cfg_options: Annotated[list[str], Flag("many")] = Field(
        [], description="KEY=VALUE pairs that override the config."
    )
    output: Path = Path("tmp.onnx")
    opset: int = Field(11, ge=7)
    shape: Annotated[list[Annotated[int, Field(ge=1)]], Flag("many")] = Field(
        [], description="A fixed input shape, in place of the test pipeline's."
    )
    softmax: bool = Field(False, description="Return probabilities instead of logits.")
    average_clips: bool = Field(False, description="Return the config's own scores for each video.")
    with_preprocessing: bool = Field(
        False, description="Take pixels from 0 to 255, and normalize in the graph."
    )
    labels: Path | None = Field(
        None, description="Class names: one on each line, `id: name`, or JSON."
    )
    is_localizer: bool = Field(False, description="Not needed: the config says so.")
    show: bool = Field(False, description="List the graph's nodes in the summary.")

    @model_validator(mode="before")
    @classmethod
    def _checkpoint_is_the_weights(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "checkpoint" in values and "weights" in values:
            raise ValueError("Give the weights once: as CHECKPOINT, or as --weights.")
        if "checkpoint" in values:
            return {"weights": values["checkpoint"], **values}
        return values
