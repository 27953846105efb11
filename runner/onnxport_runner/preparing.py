"""Runs the steps before the network on many sources, and on image files side by side."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from typing import Any

from .data import Data
from .errors import BadFile
from .network import Network
from .picture import is_path
from .pipeline import Pipeline


def prepared_in_order(
    pipeline: Pipeline, network: Network, sources: Iterable[Any]
) -> Iterator[Data | BadFile]:
    """Yield each source's data, or its error. A source may be such an error already."""

    def prepared(source: Any) -> Data | BadFile:
        try:
            is_error = isinstance(source, BadFile)
            return source if is_error else pipeline.prepare(source, network=network)
        except BadFile as error:
            return error

    workers = min(network.threads, network.batch)
    has_workers = workers > 1 and pipeline.steps[0].kind == "decode_image"
    # An array is not taken ahead of its turn, since a camera may fill it again.
    for are_files, alike in groupby(sources, is_path):
        if not (are_files and has_workers):
            yield from map(prepared, alike)
            continue
        with ThreadPoolExecutor(workers) as pool:
            while files := list(islice(alike, workers)):
                # The decoders hide warnings, and threads would restore each other's filters.
                with warnings.catch_warnings(action="ignore"):
                    done = list(pool.map(prepared, files))
                yield from done
