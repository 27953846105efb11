"""Plain columns, which are never cut to the terminal's width."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from onnxport.report.text import one_line


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[int] = ()
) -> None:
    """The columns in `numbers` are aligned to the right."""
    lines = [list(map(one_line, row)) for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (gaps[i] + cell if i in numbers else cell + gaps[i] for i, cell in enumerate(line))
        print("  ".join(cells).rstrip())
