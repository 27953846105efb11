"""Tables in plain columns, and the two commands that print one: `plugins` and `doctor`."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict

from rich.cells import cell_len

from onnxport.errors import OnnxportError
from onnxport.host import discovery
from onnxport.report.text import one_line

_NO_PLUGINS = "No plugins are installed. In the onnxport checkout, run: pip install ./plugins/NAME"


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], numbers: Collection[int] = ()
) -> None:
    """Print columns that are never cut to the terminal. Those in `numbers` align to the right."""
    lines = [list(map(one_line, row)) for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (gaps[i] + cell if i in numbers else cell + gaps[i] for i, cell in enumerate(line))
        print("  ".join(cells).rstrip())


def list_plugins() -> None:
    if rows := [_plugin_row(name) for name in discovery.installed()]:
        print_table([], rows)
    else:
        print(_NO_PLUGINS)


def _plugin_row(name: str) -> tuple[str, str, str]:
    from onnxport.host.host import implementations, merged_options

    try:
        plugin = discovery.load(name)
        implementations(plugin)
        merged_options([plugin])
    except OnnxportError as error:
        return name, "broken", f"{error.message} {error.fix}"
    return name, plugin.version or "", (plugin.module.__doc__ or "").strip().partition("\n")[0]


def show_health(as_json: bool) -> int:
    """Print what `doctor` found, and return the exit code."""
    from onnxport.tools import doctor

    findings = doctor.examine()
    if as_json:
        print(json.dumps({"format": 1, "findings": list(map(asdict, findings))}, indent=2))
    else:
        rows = []
        for found in findings:
            rows.append(["ok" if found.is_good else "FAULT", found.subject, found.words])
            rows += [["", "", line] for line in found.fix.splitlines()]
        print_table([], rows if discovery.installed() else [*rows, ["", "", _NO_PLUGINS]])
    return int(not all(found.is_good for found in findings))
