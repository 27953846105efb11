"""Packed sequences, as a padded batch whose lengths go to ONNX's recurrent operators.

The model gets a true `PackedSequence`, and may compute on its data. Beside it the lengths are kept,
and the padded form of the data too, so that the graph packs nothing unless the model looks inside.
"""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.weak import WeakIdKeyDictionary

from onnxport._torch.dispatch import tensors_in
from onnxport.exporting.primitives import recurrent
from onnxport.exporting.rewrites.calls import RewriteLog, call_name, replaced
from onnxport.following.numbers import unwrapped

_DESCRIPTION = "packed sequences"
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}
"""For each gate of ONNX, its place in torch's weights."""


@dataclass(frozen=True)
class _Layout:
    lengths: Tensor
    is_real: Tensor
    """[time, batch]: false on the padding."""


class PackedSequences:
    def __init__(self, log: RewriteLog) -> None:
        self._log = log
        self._layouts = WeakIdKeyDictionary()
        """By the `batch_sizes` of a sequence."""
        self._padded = WeakIdKeyDictionary()
        """By the `data` of a sequence, the same values as [time, batch, ...]."""
        self._read: list[tuple[Any, Any, Tensor]] = []
        """Each list or array that was read from a vector of integers, a copy, and that vector."""

    @contextmanager
    def layers_replaced(self) -> Iterator[None]:
        """Replace the `forward` of torch's recurrent layers while the block runs.

        The layers' own `forward` reads the size of the batch from a tensor's values.
        """
        with ExitStack() as stack:
            for layer in (nn.LSTM, nn.GRU, nn.RNN):
                stack.enter_context(replaced(layer, "forward", self._forward(layer.forward)))
            yield

    def takes(self, func: Callable[..., Any]) -> bool:
        """Return whether a call should go through `call`.

        Once lengths have been seen, any call may concern them.
        """
        has_begun = self._read or self._layouts
        return bool(has_begun) or call_name(func) in ("_pack_padded_sequence", "tolist", "numpy")

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = call_name(func)
        if name == "_pack_padded_sequence":
            return self._log.attempt(
                _DESCRIPTION, lambda: self._pack(*args, **kwargs), lambda: func(*args, **kwargs)
            )
        if name == "_pad_packed_sequence" and args[1] in self._layouts:
            return self._pad(*args, **kwargs)
        if name == "size" and args[0] in self._layouts and _is_running(pad_packed_sequence):
            # It passes this on as the length to pad to, where zero stands for the longest.
            return 0
        if name == "as_tensor" and self._read and _is_running(pack_padded_sequence):
            for values, as_read, source in self._read:
                if values is args[0] and np.array_equal(*unwrapped((values, as_read))):
                    return source.long()
        if self._padded:
            # The call may change the data in place.
            for tensor in tensors_in((args, kwargs)):
                self._padded.pop(tensor, None)
        result = func(*args, **kwargs)
        if name in ("tolist", "numpy") and args[0].ndim == 1 and not args[0].is_floating_point():
            self._read.append((result, copy.copy(result), args[0]))
        return result

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        padded = input.transpose(0, 1) if batch_first else input
        is_real = torch.arange(padded.shape[0])[:, None] < lengths
        counts = is_real.long().sum(1)
        batch_sizes = counts[counts > 0]
        self._layouts[batch_sizes] = layout = _Layout(lengths, is_real)
        return self._packed(padded.clone(), layout), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        layout = self._layouts[batch_sizes]
        padded = self._unpacked(data, layout)
        is_real = layout.is_real
        for _ in range(padded.ndim - 2):
            is_real = is_real.unsqueeze(-1)
        padded = padded.masked_fill(~is_real, padding)
        if isinstance(length, int) and length == 0:
            padded = padded[layout.is_real[:, 0]]
        else:
            more = padded.new_full((length, *padded.shape[1:]), padding)
            padded = torch.cat([padded, more])[:length]
        return padded.transpose(0, 1) if batch_first else padded, layout.lengths.clone()

    def _forward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def forward(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
            is_known = isinstance(input, PackedSequence) and input.batch_sizes in self._layouts
            # ONNX's LSTM has no projection.
            if not is_known or layer.proj_size:
                return original(layer, input, hx)
            layout = self._layouts[input.batch_sizes]
            state = None if hx is None else layer.permute_hidden(hx, input.sorted_indices)
            padded = self._unpacked(input.data, layout)
            output, state = _run_layers(layer, padded, layout.lengths, state)
            sequence = PackedSequence(self._packed(output, layout), *input[1:])
            return sequence, layer.permute_hidden(state, input.unsorted_indices)

        return forward

    def _packed(self, padded: Tensor, layout: _Layout) -> Tensor:
        data = padded.flatten(0, 1)[layout.is_real.flatten()]
        self._padded[data] = padded
        return data

    def _unpacked(self, data: Tensor, layout: _Layout) -> Tensor:
        """Return packed data as a padded batch. The padding holds arbitrary values."""
        if data in self._padded:
            return self._padded[data]
        rows = layout.is_real.flatten().long().cumsum(0) - 1
        return data[rows.reshape(layout.is_real.shape)]


def _is_running(function: Callable[..., Any]) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(None))


def _run_layers(module: nn.RNNBase, padded: Tensor, lengths: Tensor, state: Any) -> tuple[Any, Any]:
    """Run an LSTM, a GRU or an RNN on padded sequences, with ONNX's operators.

    `padded` and the output are [time, batch, features]. The state is as `module` has it.
    """
    directions, is_lstm = 2 if module.bidirectional else 1, module.mode == "LSTM"
    if state is None:
        zeros = padded.new_zeros(
            module.num_layers * directions, padded.shape[1], module.hidden_size
        )
        state = (zeros, zeros) if is_lstm else zeros
    # Only an LSTM has a cell. The others pass a stand-in through.
    hidden, cell = state if is_lstm else (state, state)
    hiddens, cells = [], []
    for layer in range(module.num_layers):
        own = slice(layer * directions, (layer + 1) * directions)
        output, last_hidden, last_cell = recurrent(
            padded,
            *_weights(module, module.all_weights[own]),
            lengths.int(),
            hidden[own],
            cell[own],
            module.mode,
            module.hidden_size,
            directions,
        )
        padded = output.transpose(1, 2).flatten(2)
        hiddens.append(last_hidden)
        cells.append(last_cell)
    return padded, (torch.cat(hiddens), torch.cat(cells)) if is_lstm else torch.cat(hiddens)


def _weights(module: nn.RNNBase, directions: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return ONNX's W, R and B of one layer."""
    size, order = module.hidden_size, _GATE_ORDER[module.mode]

    def reordered(index: int) -> Tensor:
        gates = [[own[index][g * size : (g + 1) * size] for g in order] for own in directions]
        return torch.stack([torch.cat(own) for own in gates])

    if module.bias:
        biases = torch.cat([reordered(2), reordered(3)], 1)
    else:
        biases = torch.zeros(len(directions), 2 * len(order) * size, dtype=directions[0][0].dtype)
    return reordered(0), reordered(1), biases
