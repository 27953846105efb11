"""The plugin's options, with those of the converter script that it replaces."""

from __future__ import annotations

import re
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

import onnxport

_BATCH_AXIS = re.compile(r"\s*([^:=,]+:)?(0|-4|batch)\s*([=,]|$)")
_SIDE_AXIS = re.compile(r"\s*([^:=,]+:)?([23]|-[12]|height|width)\s*([=,]|$)")


class Options(onnxport.Options):
    HELP_EXAMPLE = "--model net.py:Net --weights best.pt --input images:1x3x224x224"
    LEGACY_FLAGS = (
        "--model-path",
        "--model-weights-file",
        "--model-def-file",
        "--model-class-name",
        "--params-file",
        "--input-shape",
        "--model-input-type",
        "--keep-batch",
        "--output-num",
        "--op-set",
        "--model-type",
    )
    aliases: ClassVar[dict[str, str]] = {
        "--model-path": "weights",
        "--model-weights-file": "weights",
        "--params-file": "args_file",
        "--op-set": "opset",
    }

    model: str | None = Field(
        None,
        description="A class or factory: net.py:Net, torchvision.models:resnet50. For a pickled "
        "model, just the file that defines its classes.",
    )
    arg: list[str] = Field([], description="KEY=VALUE for the class or factory. Repeatable.")
    args_file: Path | None = Field(
        None, description="Its arguments as JSON, YAML, or Python that defines param_dict."
    )
    submodule: str | None = Field(None, description="Export only this part, such as encoder.")
    input: list[str] = Field(
        [],
        description="NAME:SHAPE[:DTYPE][:LOW..HIGH][:mask], like images:1x3x224x224:0..1 or "
        "ids:1x128:int64. NAME may lead into a list or dict, like state.0. The batch axis is "
        "dynamic. Repeatable. Models of timm and torchvision may need none.",
    )
    example: Path | None = Field(
        None, description="Instead of --input: the arguments of one call, from torch.save or .npz."
    )
    call_arg: list[str] = Field([], description="KEY=VALUE passed to forward. Repeatable.")
    labels: Path | None = Field(
        None, description="Class names for the answer: one on each line, `id: name`, or JSON."
    )

    model_def_file: Path | None = Field(None, description="Old form of --model: the file.")
    model_class_name: str | None = Field(None, description="Old form of --model: the class.")
    input_shape: str | None = Field(None, description="Old form of --input: [1,3,224,224]/[1,10]")
    model_input_type: str | None = Field(None, description="Their dtypes: float32,int64")
    keep_batch: int | None = Field(
        None,
        ge=0,
        le=1,
        description="1 fixes the batch axis, as --input-shape does; 0 makes it dynamic.",
    )
    output_num: int | None = Field(None, ge=1, description="Name this many output_0, output_1...")
    model_type: Literal["pytorch"] = Field("pytorch", description="For the old command line.")

    @property
    def has_free_sides(self) -> bool:
        """For a model that takes any size: whether the file's height and width are left free."""
        is_free_by_default = not self.input and not self.static
        return is_free_by_default or any(map(_SIDE_AXIS.match, self.dynamic))

    @property
    def frees_batch(self) -> bool:
        return any(map(_BATCH_AXIS.match, self.dynamic))

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.input and (self.input_shape or self.model_input_type):
            raise ValueError("Use --input, or --input-shape and --model-input-type, not both.")
        if self.example and (self.input or self.input_shape or self.keep_batch is not None):
            raise ValueError("Use --example, or describe the inputs with --input, not both.")
        if self.model and (self.model_def_file or self.model_class_name):
            raise ValueError("Use --model, or --model-def-file and --model-class-name, not both.")
        return self
