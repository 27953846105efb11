"""Moves a model's tensors out of memory that is mapped from a checkpoint."""

from __future__ import annotations

import torch
from torch import nn


def copy_into_memory(model: nn.Module) -> None:
    """Copy the model's tensors out of any memory that is mapped from a checkpoint.

    Otherwise, saving over the checkpoint would change the model in the middle of the run.
    `load_state_dict` copies, so this concerns only a pickled model and tensors that a plugin
    assigns. Views of one storage, such as tied weights, still share their memory afterwards.
    """
    attributes = [value for module in model.modules() for value in vars(module).values()]
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, attributes)]
    copies: dict[tuple[int, int], torch.UntypedStorage] = {}
    for tensor in filter(_may_be_mapped, tensors):
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in copies:
            copies[key] = storage.clone()
        layout = tensor.storage_offset(), tensor.size(), tensor.stride()
        tensor.data = tensor.new_empty(0).set_(copies[key], *layout)


def _may_be_mapped(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or not tensor.is_cpu or tensor.is_quantized:
        return False
    return not tensor.untyped_storage().resizable()  # memory that torch allocated can be resized
