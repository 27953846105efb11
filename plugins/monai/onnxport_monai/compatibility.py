"""Lets configs written for an older MONAI and a GPU build here, without a download."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from monai.utils import OptionalImportError

import onnxport
from onnxport import InputError

# Only arguments known to be gone are touched: dropping any other could change the network.
_RENAMED = {"dimensions": "spatial_dims", "n_classes": "num_classes", "pos_embed": "proj_type"}
_REMOVED = {"SwinUNETR": ["img_size"]}
_DOWNLOADS = {"pretrained": False, "pretrained_url": None}


def current_arguments(component: Any, given: dict[str, Any]) -> dict[str, Any]:
    name = getattr(component, "__name__", "")
    takes = _parameters(component)
    arguments = {}
    for key, value in given.items():
        if key not in takes and key in _REMOVED.get(name, ()):
            onnxport.notice(f"MONAI's {name} no longer takes {key}, so that was left out.")
        elif key not in takes and _RENAMED.get(key) in takes:
            arguments[_RENAMED[key]] = value
        # For torchvision's models `pretrained` also switches on a transform of the input.
        elif key in _DOWNLOADS and name != "TorchVisionFCModel":
            arguments[key] = _DOWNLOADS[key]
        else:
            arguments[key] = value
    return arguments


def _parameters(component: Any) -> set[str]:
    parts = inspect.getmro(component) if inspect.isclass(component) else [component]
    return {name for part in parts if part is not object for name in _signature(part)}


def _signature(part: Any) -> list[str]:
    try:
        return list(inspect.signature(part).parameters)
    except (TypeError, ValueError):
        return []


@contextmanager
def building(what: str, options: onnxport.Options) -> Iterator[None]:
    """Errors inside become messages about `what`."""
    with ExitStack() as stack:
        stack.enter_context(onnxport.without_downloads("Switch that off with --override or --arg."))
        stack.enter_context(patch.object(np, "product", np.prod, create=True))
        stack.enter_context(_checkpoints_read_safely(options))
        if find_spec("torchvision"):
            stack.enter_context(_without_torchvision_weights())
        try:
            yield
        except Exception as error:
            raise _explained(what, error) from error


@contextmanager
def _checkpoints_read_safely(options: onnxport.Options) -> Iterator[None]:
    """Some configs call `torch.load`, on files with NumPy arrays or tensors on a GPU."""
    real = torch.load

    def load(path: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(torch, "load", real):
            return onnxport.read_checkpoint(options, Path(path))

    with patch.object(torch, "load", load):
        yield


@contextmanager
def _without_torchvision_weights() -> Iterator[None]:
    from torchvision.models import WeightsEnum

    real = torch.nn.Module.load_state_dict

    def load_state_dict(module: torch.nn.Module, state: Any, *args: Any, **kwargs: Any) -> Any:
        return real(module, state, *args, **kwargs) if state else None

    with (
        patch.object(WeightsEnum, "get_state_dict", lambda *args, **kwargs: {}),
        patch.object(torch.nn.Module, "load_state_dict", load_state_dict),
    ):
        yield


def _explained(what: str, error: BaseException) -> InputError:
    """MONAI wraps the real error in several of its own."""
    while not isinstance(error, InputError | OptionalImportError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, InputError):
        return InputError(error.message, error.fix)
    reason = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, ImportError) or "not installed" in reason:
        return InputError(
            f"{what} needs a package that is not installed: {reason}", "Install it with pip."
        )
    return InputError(
        f"{what} cannot be built: {type(error).__name__}: {reason}",
        "Check its arguments. -v shows the traceback.",
    )
