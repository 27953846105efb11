"""`onnxport plugins` and `onnxport doctor`."""

from __future__ import annotations

import json
from dataclasses import asdict

from onnxport.cli.tables import print_table
from onnxport.errors import OnnxportError
from onnxport.host import discovery

_NONE = "No plugins are installed. In the onnxport checkout, run: pip install ./plugins/NAME"


def list_plugins() -> None:
    if rows := [_row(name) for name in discovery.installed()]:
        print_table([], rows)
    else:
        print(_NONE)


def _row(name: str) -> tuple[str, str, str]:
    from onnxport.host.host import implementations
    from onnxport.host.merging import merged_options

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
        print_table([], rows if discovery.installed() else [*rows, ["", "", _NONE]])
    return int(not all(found.is_good for found in findings))
