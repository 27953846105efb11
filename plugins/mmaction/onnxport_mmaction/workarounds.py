"""Works around faults of MMAction2. Each workaround acts only where its fault is present."""

from __future__ import annotations

import sys
from typing import Any

from torch import SymInt, Tensor, nn

import onnxport
from onnxport_mmaction._openmmlab import frameworks

MMACTION = frameworks.Framework("MMAction2", "mmaction")


def import_framework() -> None:
    with MMACTION.importing():
        import mmaction.utils.dependency

        # The wheel lacks this subpackage, although MMAction2's own code imports it.
        if not (MMACTION.folder / "models" / "localizers" / "drn").exists():
            for name in ("drn", "drn.drn"):
                onnxport.stand_in_module(
                    f"mmaction.models.localizers.{name}", "Install MMAction2 from its source."
                )
        # The multimodal models import names that transformers has dropped.
        if "mmaction.models" not in sys.modules:
            mmaction.utils.dependency.WITH_MULTIMODAL = False
        onnxport.import_code("mmaction.models")


def freeze_random_relations(model: nn.Module) -> None:
    """TRN draws frame relations at random on every call, even in testing. Keep one fixed set."""
    module: Any
    for module in model.modules():
        if type(module).__name__ != "RelationModuleMultiScale":
            continue
        for scale, count in enumerate(module.subsample_scales):
            relations = module.relations_scales[scale]
            stride = len(relations) // count
            module.relations_scales[scale] = relations[::stride][:count]
        onnxport.notice("TRN samples its frame relations at random. The file has one fixed sample.")


def temporal_convolution(x: Tensor, kernels: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Replaces the `conv2d` of TANet, which has one group for each channel of each video.

    The number of groups thus grows with the batch, but in ONNX it is a constant. A sum of shifted
    products computes the same for any batch size.
    """
    # While a model is exported, only a number that comes from a shape has one of these types.
    if not isinstance(kwargs.get("groups"), Tensor | SymInt):
        return NotImplemented
    padding = kwargs["padding"][0]
    padded = nn.functional.pad(x, (0, 0, padding, padding))
    products = []
    for offset in range(2 * padding + 1):
        end = offset - 2 * padding or None  # An end of 0 would give an empty slice.
        products.append(padded[:, :, offset:end] * kernels[:, 0, offset, :, None])
    return sum(products)
