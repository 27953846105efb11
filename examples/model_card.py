"""A plugin that builds no model, but adds a licence and an owner to any model's metadata.

onnxport run --plugin generic ... --with examples/model_card.py --licence MIT --owner vision-team
"""

from typing import TYPE_CHECKING

from pydantic import Field

import onnxport

if TYPE_CHECKING:
    from onnx import ModelProto


class Options(onnxport.Options):
    licence: str = Field(description="The SPDX name of the weights' licence.")
    owner: str = Field("", description="Who to ask about the model.")


@onnxport.hookimpl
def post_process(options: Options, onnx_model: "ModelProto") -> None:
    # These are the keys that the ONNX specification names for this purpose.
    card = {"model_license": options.licence, "model_author": options.owner}
    for key, value in card.items():
        if value:
            onnx_model.metadata_props.add(key=key, value=value)
