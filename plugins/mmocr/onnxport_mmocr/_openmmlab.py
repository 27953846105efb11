"""Points to plugins/openmmlab in a checkout. A build replaces this file with that package."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxport_openmmlab import configs, frameworks, logs, models, pipelines  # noqa: F401

# A module that has a `__path__` is a package, whose submodules are looked for there.
__path__ = [str(Path(__file__).resolve().parents[2] / "openmmlab" / "onnxport_openmmlab")]
