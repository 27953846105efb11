"""Builds the shared OpenMMLab code into this plugin. See plugins/openmmlab/README.md."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COPY = "onnxport_mmaction/_openmmlab"


class SharedCodeHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install needs no copy, and a source archive has one already.
        if version != "editable" and not Path(self.root, COPY).is_dir():
            build_data["force_include"]["../openmmlab/onnxport_openmmlab"] = COPY
