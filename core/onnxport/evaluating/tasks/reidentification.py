"""Rank-1 and mAP of queries in a gallery, by Market-1501's protocol."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxport._runner import data, pipeline
from onnxport.errors import InputError
from onnxport.evaluating.examples import some
from onnxport.evaluating.task import Example, Metric, Task, remembering
from onnxport.evaluating.tasks.image_files import entries_of, entry, files_below
from onnxport.spec import Array

_QUERY, _GALLERY = "(image_)?query", "bounding_box_test|gallery|image_test"
_NAME = re.compile(r"(-1|\d{1,9})_c(\d{1,9})", re.I)
_JUNK = -1
_QUERIES_AT_ONCE = 128
_RANKS = {"rank1": 1, "rank5": 5}


class Sighting(NamedTuple):
    identity: int
    camera: int


@dataclass(slots=True)
class Embedded:
    """An image's embedding. What a query finds is filled in once the gallery is there too."""

    truth: Sighting
    is_query: bool
    vector: Array | None
    rank: float | None = None
    """Of the first right image, from 1."""
    precision: float = 0.0


def takes_images(steps: pipeline.Pipeline) -> bool:
    return steps.steps[0].kind == "decode_image"


def read(path: Path, steps: pipeline.Pipeline, metadata: Mapping[str, Any]) -> Task[Any]:
    # The archive unpacks into a folder of its own.
    for root in (path, *entries_of(path)):
        if (query := entry(root, _QUERY)) and (gallery := entry(root, _GALLERY)):
            return Reidentification(query, gallery, steps)
    raise InputError(
        f"The model embeds images, and {path} has no query and gallery to search.",
        "Name a folder with query/ and bounding_box_test/ or gallery/, whose files are named "
        "by identity and camera, such as 0001_c1_0042.jpg.",
    )


def _sightings(folder: Path, steps: pipeline.Pipeline, is_gallery: bool) -> Iterator[Example]:
    for file in files_below(folder, steps.suffixes):
        if not (found := _NAME.match(file.name)):
            raise InputError(
                f"The name of {file} does not start with an identity and a camera.",
                "Name it like 0001_c1_0042.jpg.",
            )
        if (truth := Sighting(int(found[1]), int(found[2]))).identity != _JUNK:
            yield Example(file.relative_to(folder.parent).as_posix(), file, truth, is_gallery)


class Reidentification(Task[Embedded]):
    metrics = (Metric("rank1"), Metric("rank5"), Metric("mAP"))

    def __init__(self, query: Path, gallery: Path, steps: pipeline.Pipeline) -> None:
        known, cameras = some(_sightings(gallery, steps, True), gallery), defaultdict(set)
        for example in known:
            cameras[example.truth.identity].add(example.truth.camera)
        asked = some(_sightings(query, steps, False), query)
        usable = [one for one in asked if cameras[one.truth.identity] - {one.truth.camera}]
        if not usable:
            raise InputError(
                f"No identity of {query} is in {gallery} from another camera.",
                "Check the names: 0001_c1_0042.jpg shows identity 1 from camera 1.",
            )
        self._left_out = len(asked) - len(usable)
        self.examples = some((one for part in (usable, known) for one in part), query)
        noun = "queries" if len(usable) > 1 else "query"
        self.description = f"{len(usable):,} {noun} in a gallery of {len(known):,}"

    def outcome(self, example: Example, answer: data.Answer | None) -> Embedded:
        vector = np.asarray(answer["embedding"] if answer else [], np.float32)
        length = np.linalg.norm(vector)
        unit = vector / length if 0 < length < np.inf else None
        return Embedded(example.truth, not example.is_reference, unit)

    def hits(self, outcomes: Sequence[Embedded]) -> dict[str, Array]:
        _, ranks, _ = _searched(outcomes)
        return {name: ranks <= rank for name, rank in _RANKS.items()}

    def figures(self, outcomes: Sequence[Embedded], counts: Array) -> dict[str, float]:
        is_query, _, precisions = _searched(outcomes)
        weights, each = counts[is_query], self.hits(outcomes) | {"mAP": precisions}
        return {name: float(weights @ v / (weights.sum() or np.nan)) for name, v in each.items()}

    def by_class(self, outcomes: Sequence[Embedded]) -> dict[str, tuple[float, int]]:
        found = defaultdict[str, list[bool]](list)
        queries = (one for one in outcomes if one.is_query)
        for one, is_hit in zip(queries, self.hits(outcomes)["rank1"], strict=True):
            found[f"identity {one.truth.identity}"].append(is_hit)
        return {name: (float(np.mean(hits)), len(hits)) for name, hits in found.items()}

    def notes(self, outcomes: Sequence[Embedded]) -> list[str]:
        note = "of the queries are left out: no other camera shows their identity in the gallery."
        return [f"{self._left_out:,} {note}"] * bool(self._left_out)

    def in_words(self, outcome: Embedded) -> str:
        if outcome.rank is None:
            return ""
        return f"first match at rank {outcome.rank:.0f}" if outcome.precision else "no match"

    def truth_in_words(self, example: Example) -> str:
        return "identity {}, camera {}".format(*example.truth)

    def quality(self, outcome: Embedded) -> float:
        return outcome.precision


@remembering
def _searched(outcomes: Sequence[Embedded]) -> tuple[Array, Array, Array]:
    """Return which are queries, and for each of those its first rank and its average precision."""
    queries = [one for one in outcomes if one.is_query]
    if waiting := [one for one in queries if one.rank is None]:
        _search(waiting, [one for one in outcomes if not one.is_query])
    is_query = np.array([one.is_query for one in outcomes], bool)
    return is_query, np.array([q.rank for q in queries]), np.array([q.precision for q in queries])


def _search(queries: Sequence[Embedded], gallery: Sequence[Embedded]) -> None:
    """Rank the gallery by cosine. An image without an embedding finds nothing and is not found."""
    for query in queries:
        query.rank = np.inf
    queries = [one for one in queries if one.vector is not None]
    identities, cameras = np.array([one.truth for one in gallery]).T
    is_present = np.array([one.vector is not None for one in gallery])
    vectors = [one.vector for one in gallery if one.vector is not None]
    if len({len(one.vector) for one in (*queries, *gallery) if one.vector is not None}) > 1:
        raise InputError("The embeddings differ in length.", "Give images of one size.")
    known = np.array(vectors)
    for start in range(0, len(queries) if vectors else 0, _QUERIES_AT_ONCE):
        block = queries[start : start + _QUERIES_AT_ONCE]
        for query, cosines in zip(
            block, np.array([q.vector for q in block]) @ known.T, strict=True
        ):
            is_same = identities == query.truth.identity
            is_right = is_same & (cameras != query.truth.camera)
            wrong = np.sort(cosines[~is_same[is_present]])
            right = np.sort(cosines[is_right[is_present]])[::-1]
            # A wrong image goes first in a tie, or the order of the files would earn points.
            found = np.arange(1, len(right) + 1)
            ranks = found + len(wrong) - wrong.searchsorted(right)
            query.rank = float(ranks[0]) if len(ranks) else np.inf
            query.precision = float((found / ranks).sum() / is_right.sum())
