"""`onnxport plugins`."""

from __future__ import annotations

from onnxport.errors import OnnxportError
from onnxport.host import discovery


def list_plugins() -> None:
    rows = [_row(name) for name in discovery.installed()]
    if not rows:
        print("No plugins are installed. In the onnxport checkout, run: pip install ./plugins/NAME")
    for name, version, text in rows:
        print(f"{name:{max(len(row[0]) for row in rows)}}  {version:7}  {text}")


def _row(name: str) -> tuple[str, str, str]:
    try:
        plugin = discovery.load(name)
    except OnnxportError as error:
        return name, "broken", error.message
    return name, plugin.version or "", (plugin.module.__doc__ or "").strip().partition("\n")[0]
