"""Runs the model again to show what rounding alone does to its outputs, cheapest run first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from onnxport._support.arrays import epsilon, is_float
from onnxport._torch.dispatch import OperatorMode, address, tensors_in
from onnxport.building.prepared import PreparedModel
from onnxport.spec import Array, Feed

_SATURATING = {"sigmoid", "tanh", "erf"}
_GATED = {"silu", "gelu", "mish"}
"""Activations that multiply their input by a saturating function of it."""
_REDUCTIONS = {"sum", "mean"}
_NORMS = {"native_batch_norm", "native_group_norm", "native_layer_norm"}
"""They return their output, each group's mean and its scale. The first is also InstanceNorm."""
_SUM_LANES = 32
"""About how many terms a runtime adds for each unit in the last place that a long sum loses."""
_RUNS_WITH_RESULTS_MOVED = 3


def with_other_rounding(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    yield from with_last_bits_changed(model, feed)
    yield from with_float64(model, feed)


def with_last_bits_changed(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    yield from run_with_last_bits_changed(model, feed)


def with_float64(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    yield from run_in_float64(model, feed)


def with_every_result_moved(model: PreparedModel, feed: Feed) -> Iterator[list[Array]]:
    for seed in range(_RUNS_WITH_RESULTS_MOVED):
        yield from run_in(_LastBitsMoved(seed), model, feed)


def run_in(mode: OperatorMode, model: PreparedModel, feed: Feed) -> list[list[Array]]:
    """Run the model in a mode. Return a list of its result, or an empty one if it raises."""
    model.snapshot.restore()
    with suppress(Exception), mode:
        return [model.program.run(feed)]
    return []


def run_with_last_bits_changed(model: PreparedModel, feed: Feed) -> list[list[Array]]:
    return run_in(_RuntimeRounding(), model, _with_last_bits_changed(feed))


def run_in_float64(model: PreparedModel, feed: Feed) -> list[list[Array]]:
    wide = tuple(array.astype(np.float64) if is_float(array.dtype) else array for array in feed)
    model.snapshot.restore()
    try:
        return [model.program.in_float64().run(wide)]
    except Exception:  # Some operators lack float64, and some models cast to float32 themselves.
        return []
    finally:
        model.snapshot.restore()


def _with_last_bits_changed(feed: Feed) -> Feed:
    """Change the last bits, so that every operator rounds differently. Whole numbers may be ids."""
    rng, changed = np.random.default_rng(0), []
    for array in feed:
        if is_float(array.dtype) and np.isfinite(array).all():
            steps = rng.integers(-1, 2, array.shape) * (array % 1 != 0)
            array = np.asarray(array * (1 + epsilon(array.dtype) * steps)).astype(array.dtype)
        changed.append(array)
    return tuple(changed)


class NoisyMode(OperatorMode):
    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return (torch.rand(like.shape, generator=self._generator) * 2 - 1).to(like.dtype)


class _RuntimeRounding(NoisyMode):
    """Adds the error that runtimes have in the operators which they compute less exactly."""

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operator_name(func)
        gate = args[0].abs() if name in _GATED else 1
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return result
        eps = torch.finfo(result.dtype).eps
        if name in _SATURATING or name in _GATED:
            # Runtimes use polynomials with a fixed absolute error.
            result.add_(self._noise(result) * gate * eps / 2)
        elif name in _REDUCTIONS and result.numel():
            # Runtimes add the terms one after another, where torch adds them pairwise.
            terms = args[0].numel() / result.numel()
            result.mul_(1 + self._noise(result) * eps * terms**0.5 / 8)
        elif name == "embedding":
            # Integer inputs have no last bit to change, so the change is made here.
            result.mul_(1 + self._noise(result) * eps)
        return result


class _LastBitsMoved(_RuntimeRounding):
    """Changes the last bits of every new float, even where the input has none to change.

    torch normalizes a constant to exactly zero, where a runtime is left with its rounding error.
    """

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().operator(func, args, kwargs)
        sources = tensors_in((args, kwargs))
        shared = set(map(address, sources))
        for tensor in tensors_in(result) if sources else ():
            is_dense = tensor.layout == torch.strided
            if is_dense and tensor.is_floating_point() and address(tensor) not in shared:
                # Whole numbers stay, since they are exact in every runtime.
                step = 2 * torch.finfo(tensor.dtype).eps * (tensor != tensor.round())
                tensor.mul_(1 + self._noise(tensor) * step)
        if operator_name(func) in _NORMS and result[1].numel() and result[0].numel():
            self._shift_flat_groups(args[0], *result)
        return result

    def _shift_flat_groups(
        self, input: torch.Tensor, output: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor
    ) -> None:
        """Shift each group of equal values, as a runtime's mean of them does.

        In a sum of many equal terms the errors add up. That moves a whole group in one direction,
        which later pooling does not average away.
        """
        groups = input.reshape(mean.numel(), -1)
        is_typical = groups.isclose(groups.median(1, keepdim=True).values, rtol=1e-3)
        is_flat = is_typical.float().mean(1) > 0.5
        error = torch.finfo(input.dtype).eps * (1 + groups.shape[1] / _SUM_LANES)
        shift = self._noise(mean.flatten()) * error * (mean * scale).flatten() * is_flat
        output.add_(shift[:, None].expand_as(groups).reshape(output.shape))


def operator_name(func: Any) -> str:
    return func.name().rpartition("::")[2].partition(".")[0].rstrip("_")
