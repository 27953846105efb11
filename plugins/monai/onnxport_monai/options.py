"""The plugin's options, with those of the FlexibleUNet script that it replaces."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

import onnxport
from onnxport import Flag

_ONLY_FOR = {
    "FlexibleUNet": {"width", "height", "backbone"},
    "--network": {"arg", "args_file"},
    "--bundle": {"bundle_config", "network_id", "override"},
}


class Options(onnxport.Options):
    HELP_EXAMPLE = "--bundle spleen_ct_segmentation"
    LEGACY_FLAGS = ("--model", "--outpath", "--width", "--height", "--multigpu")
    aliases: ClassVar[dict[str, str]] = {"--model": "weights"}

    opset: int = Field(15, ge=7)
    bundle: Path | None = Field(None, description="A bundle's folder or zip file.")
    bundle_config: Path | None = Field(None, description="Its config, if not configs/inference.*")
    network_id: str | None = Field(
        None, description="Its network, if not network_def; or several, with commas."
    )
    override: list[str] = Field(
        [], description="KEY=VALUE in its config, such as a#b=1. Repeatable."
    )
    network: str | None = Field(None, description="A class of monai.networks.nets, such as UNet.")
    arg: list[str] = Field([], description="KEY=VALUE for that class. Repeatable.")
    args_file: Path | None = Field(None, description="Its arguments as JSON or YAML.")
    size: Annotated[list[int], Flag("many")] = Field([], description="The spatial size: 96 96 96.")
    batch_size: int | None = Field(None, ge=1, description="Fix the batch axis at this size.")
    dynamic_spatial: bool = Field(False, description="Make the spatial axes dynamic.")
    activation: Literal["softmax", "sigmoid"] | None = Field(
        None, description="Apply it to the output."
    )
    argmax: bool = Field(False, description="Return labels instead of a channel per class.")
    proj_attn: Literal["unused", "used"] | None = Field(
        None, description="For a checkpoint from MONAI Generative: whether its model ran proj_attn."
    )

    outpath: Path | None = Field(
        None, description="Like --output, but an existing file is refused."
    )
    width: int = Field(736, ge=1, description="FlexibleUNet: the first spatial size.")
    height: int = Field(480, ge=1, description="FlexibleUNet: the second spatial size.")
    backbone: str = Field("efficientnet-b0", description="FlexibleUNet: its encoder.")
    in_channels: int = Field(3, ge=1, description="The channels of the input.")
    out_channels: int = Field(2, ge=1, description="The channels of the output.")
    multigpu: bool = Field(False, description="Not needed: multi-GPU checkpoints always load.")

    @model_validator(mode="before")
    @classmethod
    def _outpath_is_an_output_that_is_never_replaced(cls, values: dict[str, Any]) -> dict[str, Any]:
        if "outpath" in values and "output" in values:
            raise ValueError("Use --outpath or --output, not both.")
        rest = {name: value for name, value in values.items() if name != "outpath"}
        return (
            {"clobber": False, **rest, "output": values["outpath"]} if "outpath" in values else rest
        )

    @field_validator("size", mode="before")
    @classmethod
    def _size_as_typed(cls, words: Any) -> Any:
        words = [words] if isinstance(words, int) else words
        return onnxport.parse_shape(" ".join(map(str, words))) if words else words

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.bundle and self.network:
            raise ValueError("Use --bundle or --network, not both.")
        source = "--bundle" if self.bundle else "--network" if self.network else "FlexibleUNet"
        for owner, names in _ONLY_FOR.items():
            for name in sorted(names & self.model_fields_set) if owner != source else ():
                raise ValueError(f"--{name.replace('_', '-')} is for {owner}, not for {source}.")
        if self.bundle and self.model_fields_set & {"in_channels", "out_channels"}:
            raise ValueError("A bundle has its own channels. Change them with --override.")
        return self
