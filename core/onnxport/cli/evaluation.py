"""`onnxport eval`: reads its flags, and prints its table."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from onnxport._support.context import RunContext
from onnxport.cli.display import displayed
from onnxport.errors import InputError
from onnxport.host.host import Host
from onnxport.options import Options


def evaluate(
    files: list[Path], host: Host | None, options: Options, folder: Path, values: dict[str, Any]
) -> None:
    from onnxport.pipeline import evaluation

    # A recipe's data serves here too. Its report is that of its export, and stays.
    data = Path(values["data"]) if values["data"] else options.data and folder / options.data
    if not data:
        raise InputError("--data PATH is required.", "Name class folders, or a file of labels.")
    labels, report = values.get("labels_") or values.get("labels"), values["report"]
    is_quiet = values["quiet_"] or not (values["verbose_"] or os.isatty(2))
    with displayed(is_quiet, values["verbose_"]) as progress:
        found = evaluation.evaluate(
            *(files, data, host, options, RunContext(progress)),
            folder=folder,
            threads=values["threads_"],
            labels=Path(labels) if labels and isinstance(labels, str) else None,
            report=Path(report) if report else None,
        )
    print(json.dumps(found.to_dict(), indent=2) if values["json_"] else found)
