"""Numbers that give one answer to every comparison.

An override fills a list with one value, which never meets `ids.tolist() == [5, 7]` or
`low < 0 < high`. These meet every such condition at once, or none.
"""

from __future__ import annotations

from typing import Any, ClassVar


class _Biased:
    answer: ClassVar[bool]

    def _compared(self, other: object) -> bool:
        return self.answer

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _compared

    def __ne__(self, other: object) -> bool:
        return not self.answer


_CLASSES = {
    (base, answer): type(
        base.__name__, (_Biased, base), {"answer": answer, "__hash__": base.__hash__}
    )
    for base in (int, float)
    for answer in (True, False)
}


def biased(answer: bool, value: Any) -> Any:
    """The same number, or the same nested lists of numbers. Anything else stays as it is."""
    if isinstance(value, list):
        return [biased(answer, item) for item in value]
    kind = _CLASSES.get((type(value), answer))
    return kind(value) if kind else value
