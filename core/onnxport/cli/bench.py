"""`onnxport bench`: reads its flags, and prints its table."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxport._support import context
from onnxport.cli.display import displayed
from onnxport.cli.tables import print_table
from onnxport.errors import InputError
from onnxport.host.host import Host
from onnxport.host.usercode import imports_restored
from onnxport.options import Options
from onnxport.report.text import size_text


def bench(
    files: list[Path], host: Host | None, options: Options, folder: Path, values: dict[str, Any]
) -> None:
    from onnxport.tools import bench

    if not files:
        raise InputError("No file was named.", "Write: onnxport bench FILE... [options]")
    if not 0 <= values["seconds_"] <= 3600:
        raise InputError("--seconds must be from 0 to 3600.")
    settings = bench.Settings(
        _numbers("--batches", values["batches_"]),
        _numbers("--threads", values["threads_"] or f"1,{os.cpu_count() or 1}"),
        _axes(values["axes_"]),
        values["seconds_"],
    )
    if max(settings.threads) > 1024:
        raise InputError("--threads goes up to 1024.")
    with (
        displayed(values["quiet_"], values["verbose_"]) as progress,
        context.recording(context.RunContext(progress)),
        imports_restored(host.folders if host else ()),
    ):
        rows = bench.measure(files, host, options, folder, settings)
    if values["json_"]:
        print(json.dumps({"format": 1, "rows": list(map(asdict, rows))}, indent=2))
        return
    print_table(
        ["", "batch", "threads", "median ms", "p95 ms", "per second", "size"],
        [
            [
                f"{row.name} on {row.target}" if row.target else row.name,
                *(str(row.batch), str(row.threads)),
                *(f"{figure:.2f}" for figure in (row.median_ms, row.p95_ms)),
                *(f"{row.per_second:.1f}", size_text(row.size_bytes)),
            ]
            for row in rows
        ],
        numbers=range(1, 7),
    )


def _numbers(flag: str, text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", text := text.replace(" ", "")):
        raise InputError(f"{flag} {text} cannot be read.", "Write positive numbers, like 1,4,8.")
    return list(dict.fromkeys(map(int, text.split(","))))


def _axes(text: str) -> dict[str, int]:
    pairs = [part.rpartition("=") for part in text.split(",") if part]
    if not all(name for name, _, _ in pairs):
        raise InputError(f"--axes {text} cannot be read.", "Write it like height=512,width=512.")
    return {name.strip(): _numbers("--axes", size)[0] for name, _, size in pairs}
