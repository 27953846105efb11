"""The answer to a question, which the file's answer is held to.

transformers 5 has no pipeline for this task. So this works out what that of 4.57 did, from the
framework's tokenizer and model. It shares no code with the runner, and tries the spans one by one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from onnxport_transformers.references import padded_rows


class QuestionReference:
    def __init__(
        self, model: Any, tokenizer: Any, pair: list[str], window: int, overlap: int
    ) -> None:
        question, self._context = pair
        self._side = int(tokenizer.padding_side == "right")
        self._cls = tokenizer.cls_token_id
        self._windows = tokenizer(
            *([question, self._context] if self._side else [self._context, question]),
            truncation="only_second" if self._side else "only_first",
            max_length=window,
            stride=overlap,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        rows = self._windows["input_ids"]
        self.ids = padded_rows(rows)
        self._outputs = []
        for row in range(len(rows)):
            inputs = {n: torch.tensor([self._windows[n][row]]) for n in tokenizer.model_input_names}
            self._outputs.append(model(**inputs, return_dict=True))

    def answer(
        self,
        max_answer_len: int = 15,
        align_to_words: bool = True,
        handle_impossible_answer: bool = False,
    ) -> dict[str, Any]:
        candidates: list[dict[str, Any]] = []
        for row in range(len(self._outputs)):
            spans = sorted(self._spans(row, max_answer_len), key=lambda span: -span[0])
            for score, first, last in spans[: 12 if align_to_words else 1]:
                start = self._place(row, first, align_to_words)[0]
                end = self._place(row, last, align_to_words)[1]
                text = self._context[start:end]
                same = [other for other in candidates if other["answer"].lower() == text.lower()]
                if same:
                    same[0]["score"] += score
                else:
                    candidates.append({"answer": text, "start": start, "end": end, "score": score})
        if handle_impossible_answer:
            score = min(map(self._score_of_no_answer, range(len(self._outputs))))
            candidates.append({"answer": "", "start": 0, "end": 0, "score": score})
        return candidates[int(np.argmax([candidate["score"] for candidate in candidates]))]

    def _spans(self, row: int, longest: int) -> Iterator[tuple[float, int, int]]:
        starts, ends = self._probabilities(row)
        inside = [n for n, side in enumerate(self._windows.sequence_ids(row)) if side == self._side]
        for number, first in enumerate(inside):
            for last in inside[number : number + longest]:
                yield starts[first] * ends[last], first, last

    def _score_of_no_answer(self, row: int) -> float:
        ids = self._windows["input_ids"][row]
        if self._cls not in ids:
            return 0.0
        return math.prod(scores[ids.index(self._cls)] for scores in self._probabilities(row))

    def _probabilities(self, row: int) -> list[list[float]]:
        """Return those of the start and of the end. Only the context and CLS have any."""
        tokens = zip(self._windows["input_ids"][row], self._windows.sequence_ids(row), strict=True)
        is_out = torch.tensor([side != self._side and token != self._cls for token, side in tokens])
        return [
            self._outputs[row][name][0].masked_fill(is_out, -math.inf).softmax(0).tolist()
            for name in ("start_logits", "end_logits")
        ]

    def _place(self, row: int, token: int, whole_word: bool) -> tuple[int, int]:
        word = self._windows.word_ids(row)[token]
        if whole_word and word is not None:
            return self._windows.word_to_chars(row, word, sequence_index=self._side)
        return self._windows["offset_mapping"][row][token]
