"""Points to runner/ in a checkout. A wheel has a copy of that package in this file's place.

The core checks answers with the runner's own code, and cannot require it from an index.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxport_runner import (  # noqa: F401
        adjusting,
        cache,
        data,
        decoder,
        digest,
        errors,
        files,
        network,
        parts,
        pipeline,
        providers,
        session,
        state,
        step,
        texts,
        vocabulary,
    )

# A module that has a `__path__` is a package, whose submodules are looked for there.
__path__ = [str(Path(__file__).resolve().parents[2] / "runner" / "onnxport_runner")]
