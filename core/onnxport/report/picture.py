"""A picture in the HTML report."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Picture:
    """One output on one probe, as PNG files by their captions."""

    title: str
    images: dict[str, bytes]
