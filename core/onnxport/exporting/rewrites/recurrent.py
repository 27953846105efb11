"""Runs an LSTM, a GRU or an RNN of torch on padded sequences, as ONNX's operators do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from onnxport.exporting.primitives import recurrent

_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}
"""For each gate of ONNX, its place in torch's weights."""


def run_layers(module: nn.RNNBase, padded: Tensor, lengths: Tensor, state: Any) -> tuple[Any, Any]:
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
