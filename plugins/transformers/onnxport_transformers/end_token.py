"""The classifiers with an encoder and a decoder, such as BART's, which read a text's end token.

Their own `forward` raises unless all rows have the same number of end tokens. A graph cannot raise,
and would mix up such rows. So each row's last one is looked up by itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_TYPES = ("bart", "bigbird_pegasus", "mbart", "mt5", "mvp", "plbart", "t5", "umt5")


def is_read_by(model: Any) -> bool:
    """Tell whether a model classifies by its end token. Code of its own may do anything."""
    return model.config.model_type in _TYPES and type(model).__module__.startswith("transformers.")


class EndTokenClassifier(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # BART's body shifts the ids for its decoder, and T5's leaves that to the classifier.
        shift = getattr(self.model, "_shift_right", None)
        hidden = self.model.base_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=shift(input_ids) if shift else None,
            use_cache=False,
        )[0]
        is_end = (input_ids == self.model.config.eos_token_id) * attention_mask
        last = (is_end * torch.arange(input_ids.shape[1])).amax(1)
        return self.model.classification_head(hidden[torch.arange(hidden.shape[0]), last])

    def with_end_tokens(self, drawn: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """End each row of a probe as a text does."""
        ids, lengths = drawn["input_ids"].copy(), drawn["attention_mask"].sum(1)
        ids[np.arange(len(ids)), lengths - 1] = self.model.config.eos_token_id
        return {"input_ids": ids}
