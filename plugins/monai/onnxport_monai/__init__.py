"""MONAI: FlexibleUNet, any network of monai.networks.nets, and bundles."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxport
from onnxport_monai.framework import import_monai
from onnxport_monai.options import Options

if TYPE_CHECKING:
    from onnxport_monai.source import Source

__all__ = [
    "Options",
    "build_model",
    "import_framework",
    "infer_with_framework",
    "list_parts",
    "make_dummy_inputs",
    "patch_for_export",
]


@onnxport.hookimpl
def list_parts(options: Options) -> list[str] | None:
    if not options.bundle:
        return None
    import_monai()
    from onnxport_monai import bundle

    networks = bundle.chosen_networks(options)
    return networks if len(networks) > 1 else None


@onnxport.hookimpl
def build_model(options: Options, part: str | None = None) -> onnxport.Model:
    options = options.model_copy(update={"network_id": part}) if part else options
    import_monai()
    from onnxport_monai import bundle, flexible_unet, networks, steps, workflow
    from onnxport_monai.head import Head
    from onnxport_monai.source import CannotRun

    load = (
        bundle.load if options.bundle else networks.load if options.network else flexible_unet.load
    )
    source = load(options)
    has_overlaps = source.workflow.has_overlapping_masks
    try:
        if (options.argmax or options.activation) and source.gives_masks:
            workflow.require_fitting_head(source.workflow, options)
        file_steps = steps.steps_of(source, options)
    except CannotRun:
        # Most likely the size is wrong, which the later stages explain with its cure.
        file_steps = []
        onnxport.notice("The network rejects an input of zeros, so the file has no steps.")
    measure: Any = "channel_dice" if has_overlaps else "dice"
    facts = {"layout": "channels first", "activation": options.activation or "none"}
    return onnxport.Model(
        Head(source.network, source.output, options.activation, options.argmax).eval(),
        metadata={**facts, "argmax": options.argmax, **source.metadata},
        measure=measure if source.is_segmentation else None,
        context=source,
        steps=file_steps,
    )


@onnxport.hookimpl
def make_dummy_inputs(options: Options, context: Source) -> onnxport.Inputs:
    from onnxport_monai import axes, samples

    inputs = axes.described(context, options)
    return onnxport.Inputs(inputs, read_sample=samples.reader(context))


@onnxport.hookimpl
def patch_for_export(stack: ExitStack) -> None:
    """Warp stacks its grid once for each image, which freezes the batch. One grid broadcasts."""
    from unittest.mock import patch

    from monai.networks.blocks import Warp

    stacked = Warp.get_reference_grid

    def shared(self: Warp, field: Any, *args: Any, **kwargs: Any) -> Any:
        return stacked(self, field[:1], *args, **kwargs)

    stack.enter_context(patch.object(Warp, "get_reference_grid", shared))


@onnxport.hookimpl
def infer_with_framework(
    options: Options, model: Any, context: Source, path: Path
) -> onnxport.Reference | None:
    from onnxport_monai import reference

    return reference.infer(model, context, path, options) if context.workflow.before else None


@onnxport.hookimpl
def import_framework() -> str:
    return f"MONAI {import_monai()}"
