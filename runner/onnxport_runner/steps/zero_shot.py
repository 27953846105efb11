"""Zero-shot classification: a model of entailment judges a hypothesis for each candidate label.

Without such labels these steps change nothing, and the model classifies a text or a pair.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from string import Formatter
from typing import ClassVar

import numpy as np

from ..data import Data
from ..errors import BadFile
from ..step import Index, Step, adjustable
from ..truncation import Truncation
from .answers import Classify
from .inference import set_token_rows
from .tokens import Tokenize

_MOST_LABELS = 2**12


@dataclass(frozen=True, kw_only=True)
class Hypothesize(Step):
    """Makes a hypothesis about the text from each candidate label, if there are any."""

    kind: ClassVar[str] = "hypothesize"

    candidate_labels: list[str] | str | None = field(
        default=None,
        metadata=adjustable("labels for zero-shot, with commas between; or repeat it for each"),
    )
    hypothesis_template: str = field(
        default="This example is {}.", metadata=adjustable("a sentence with {} for such a label")
    )
    expects_labels: bool = False
    """Whether a user who gives none is told so."""

    def __post_init__(self) -> None:
        labels = self._labels
        if self.candidate_labels is not None and not 1 <= len(labels) <= _MOST_LABELS:
            raise ValueError(f"has {len(labels)} candidate labels. Give 1 to {_MOST_LABELS:,}")
        if not all(label.strip() for label in labels):
            raise ValueError("has an empty candidate label. Drop it")
        if not _takes_one_label(self.hypothesis_template):
            raise ValueError(
                f"has the template {self.hypothesis_template[:60]!r}. Give one with a single {{}} "
                "for the label, as in 'This text is about {}'"
            )

    @property
    def warning(self) -> str:
        if self._labels or not self.expects_labels:
            return ""
        return "Without --candidate-labels, the answers are the model's own labels of entailment."

    @property
    def _labels(self) -> list[str]:
        if isinstance(self.candidate_labels, str):
            return list(filter(None, map(str.strip, self.candidate_labels.split(","))))
        return self.candidate_labels or []

    def apply(self, data: Data) -> None:
        template = self.hypothesis_template
        data.hypotheses = [(label, template.format(label)) for label in self._labels]


def _takes_one_label(template: str) -> bool:
    """Tell whether a template does nothing but take the label.

    It may come with the file, so it gets to read no attribute and to set no width.
    """
    try:
        places = [place[1:] for place in Formatter().parse(template) if place[1] is not None]
    except ValueError:
        return False
    return places == [("", "", None)] or set(places) == {("0", "", None)}


@dataclass(frozen=True, kw_only=True)
class TokenizePremise(Tokenize):
    """Turns the text into token ids, in a row of its own with each hypothesis."""

    kind: ClassVar[str] = "tokenize_premise"

    cut_at: Index = 0
    """The most tokens in a row with a hypothesis, which is never cut itself. 0 is no limit."""

    def apply(self, data: Data) -> None:
        if not data.hypotheses:
            super().apply(data)
            return
        text, *second = data.text
        if any(second):
            raise BadFile("candidate labels are for one text, so drop them or the second text")
        if not text.strip():
            raise BadFile("the text is empty")
        self.loaded.encode_special_tokens = self.splits_special
        truncation = Truncation(self.loaded, self.cut_at, keeps_start=self.cut_from == "right")
        pairs = [(text, hypothesis) for _, hypothesis in data.hypotheses]
        rows = list(map(truncation.cut_first if self.cut_at else truncation.whole, pairs))
        set_token_rows(data, rows)
        data.marks["truncated"] = any(row.is_cut for row in rows)
        if data.marks["truncated"]:
            data.notes.append(
                f"The text was cut to fit into {self.cut_at} tokens with a hypothesis, so its "
                f"{'end' if self.cut_from == 'right' else 'start'} was not read. "
                "Split it to have all of it read."
            )


@dataclass(frozen=True, kw_only=True)
class RankHypotheses(Step):
    """Answers with the candidate labels, if there are any, by how well the text entails each."""

    kind: ClassVar[str] = "rank_hypotheses"

    entailment: Index
    contradiction: Index
    """The columns of those two among the logits."""
    multi_label: bool = field(
        default=False, metadata=adjustable("score each candidate label by itself")
    )

    def apply(self, data: Data) -> None:
        if not data.hypotheses:
            return
        logits = data.values.astype(float)
        entailed = logits[:, self.entailment]
        if self.multi_label or len(logits) == 1:
            total = np.logaddexp(entailed, logits[:, self.contradiction])
        else:
            total = np.logaddexp.reduce(entailed)
        data.values = np.exp(entailed - total)[None]
        Classify(top=len(logits), labels=[label for label, _ in data.hypotheses]).apply(data)
