"""What onnxport needs to know about layers, and torch does not make public."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from onnxport._torch.lookup import optional

FUNCTIONAL_MODULES = ("torch.nn.functional", "torch._C._nn")
"""Where the functions of `torch.nn.functional` are defined. A pickle names them by these."""

_PUBLIC_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_PUBLIC_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch or instance norm. Frameworks derive theirs from the private base."""
    return isinstance(module, getattr(nn.modules.batchnorm, "_NormBase", _PUBLIC_NORMS))


def is_convolution(module: nn.Module) -> bool:
    return isinstance(module, getattr(nn.modules.conv, "_ConvNd", _PUBLIC_CONVOLUTIONS))


def is_quantized(module: nn.Module) -> bool:
    """Whether it is one of the layers that `convert` and `quantize_dynamic` put into a model."""
    packages = (kind.__module__.split(".") for kind in type(module).__mro__)
    return any(
        parts[:3] == ["torch", "ao", "nn"] and "quantized" in parts and "reference" not in parts
        # A `FloatFunctional` lives there too, and is part of the float model.
        for parts in packages
        if "functional_modules" not in parts
    )


def causal_mask_detector() -> tuple[Any, str] | None:
    """The module and the name of the function with which `nn.Transformer` inspects its masks."""
    module, name = nn.modules.transformer, "_detect_is_causal_mask"
    return (module, name) if hasattr(module, name) else None


@dataclass(frozen=True)
class QuantizationClasses:
    """Of `torch.ao.quantization`, which is deprecated. Without it, each is empty."""

    fake_quantizer: tuple[Any, ...]
    fused: tuple[Any, ...]
    """Fake quantizers that observe and round in one operator."""
    fixed: tuple[Any, ...]
    """Fake quantizers whose scale does not depend on what they observe."""
    observer: tuple[Any, ...]


@cache
def quantization_classes() -> QuantizationClasses:
    def classes(*names: str) -> tuple[Any, ...]:
        return tuple(filter(None, (optional(f"torch.ao.quantization:{name}") for name in names)))

    return QuantizationClasses(
        classes("FakeQuantize", "FusedMovingAvgObsFakeQuantize"),
        classes("FusedMovingAvgObsFakeQuantize"),
        classes("FixedQParamsFakeQuantize"),
        classes(
            *("MinMaxObserver", "PerChannelMinMaxObserver", "HistogramObserver"),
            *("MovingAverageMinMaxObserver", "MovingAveragePerChannelMinMaxObserver"),
        ),
    )


def with_layer_versions(state: Mapping[str, Tensor], current: Mapping[str, Any]) -> dict[str, Any]:
    """`state`, marked with the layer versions of `current`, a model's own `state_dict()`.

    Without versions, `load_state_dict` takes the keys for old ones and converts them.
    """
    marked: Any = OrderedDict(state)
    marked._metadata = getattr(current, "_metadata", None)
    return marked
