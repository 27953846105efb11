"""Sends the rows of several files through the network in one call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .data import Array, Data
from .network import Network
from .steps.inference import Inference, Run, is_padded

ROUNDING = 1e-4
"""Of an output's largest value. A runtime may sum in another order at another batch size."""


class Batcher:
    """Some models mix the rows of a batch, and dynamic int8 scales by all of them.

    An answer must not depend on the files beside it. So the first batch is compared with its first
    and last file alone, and where they differ each file has its own calls from then on.
    """

    def __init__(self, inference: Inference, network: Network) -> None:
        self._inference, self._network = inference, inference.adapted(network)
        self._is_allowed = isinstance(inference, Run) and self._network.has_a_row_for_each_row
        self._is_tested = False

    def can_join(self, group: Sequence[Data], data: Data) -> bool:
        return not group or group[0].values.shape[1:] == data.values.shape[1:]

    def is_full(self, group: Sequence[Data]) -> bool:
        if not self._is_allowed:
            return True
        rows = sum(len(data.values) for data in group)
        return rows >= self._network.rows_per_call(group[0].values[:1].nbytes)

    def infer_together(self, group: Sequence[Data]) -> bool:
        """Returns False, with the files as they were, if each must be run alone."""
        run = self._inference
        if len(group) < 2 or not isinstance(run, Run) or any(map(is_padded, group)):
            return False
        feeds = [run.feed(data) for data in group]
        try:
            outputs = self._network([np.concatenate(parts) for parts in zip(*feeds, strict=True)])
            ends = np.cumsum([len(feed[0]) for feed in feeds])[:-1]
            results = list(zip(*(np.split(output, ends) for output in outputs), strict=True))
            if not self._is_tested:
                self._is_allowed = all(self._agrees(feeds[i], results[i]) for i in (0, -1))
                # Copies of one file would agree however the model mixes them.
                self._is_tested = not np.array_equal(feeds[0][0], feeds[-1][0])
        except Exception:
            return False  # Run alone, the file that is to blame gets the error.
        for data, result in zip(group, results, strict=True) if self._is_allowed else ():
            run.accept(data, result, self._network)
        return self._is_allowed

    def _agrees(self, feed: Sequence[Array], batched: Sequence[Array]) -> bool:
        return all(
            one.shape == two.shape
            and np.allclose(one, two, rtol=0, atol=ROUNDING * float(np.abs(one).max(initial=0)))
            for one, two in zip(self._network(feed), batched, strict=True)
        )
