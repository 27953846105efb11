"""Imports an OpenMMLab framework next to today's versions of its dependencies."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnxport
from onnxport import InputError


@dataclass(frozen=True)
class Framework:
    name: str
    """The name that messages use, such as "MMAction2"."""
    package: str
    """The name to import, such as "mmaction". The plugin and the registry's scope have it too."""

    @property
    def folder(self) -> Path:
        return _package_folder(self.package)

    @property
    def version(self) -> str:
        return importlib.import_module(self.package).__version__

    @property
    def registry(self) -> Any:
        """The registry that builds models from configs."""
        return importlib.import_module(f"{self.package}.registry").MODELS

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Import the framework's models inside this block, which explains a failed import."""
        try:
            if self.version < "1":
                raise ImportError(f"{self.name} 1.x is needed, also for 0.x configs")
            _stand_in_for_compiled_operators()
            _find_base_configs_without_pkg_resources()
            yield
        except (ImportError, AssertionError) as error:  # OpenMMLab checks versions with asserts.
            raise InputError(
                f"{self.name} cannot be imported: {error}", self._fix_for(error)
            ) from error
        self._unregister_unloaded_classes()

    def _fix_for(self, error: Exception) -> str:
        if "libGL" in str(error):
            return "OpenCV needs libGL. Run: apt install libgl1"
        return f"In the onnxport checkout, run: pip install './plugins/{self.package}[framework]'"

    def _unregister_unloaded_classes(self) -> None:
        """Each run imports a config's `custom_imports` again, and a name registers only once."""
        classes = self.registry.module_dict
        for name, registered in list(classes.items()):
            if registered.__module__ not in sys.modules:
                del classes[name]


def has_compiled_operators() -> bool:
    """Whether this is the compiled mmcv and not mmcv-lite. Ask after the framework is imported."""
    return hasattr(sys.modules["mmcv._ext"], "__file__")


def _stand_in_for_compiled_operators() -> None:
    """mmcv-lite has no compiled operators, but importing any part of `mmcv.ops` asks for them."""
    if "mmcv._ext" not in sys.modules and not find_spec("mmcv._ext"):
        onnxport.stand_in_module("mmcv._ext", "Install the compiled mmcv in place of mmcv-lite.")


def _find_base_configs_without_pkg_resources() -> None:
    """mmengine resolves `_base_ = "package::path"` with pkg_resources, which setuptools dropped."""
    if not find_spec("pkg_resources"):
        config_module = importlib.import_module("mmengine.config.config")
        # Every package counts as installed here. One that is not fails when it is imported.
        vars(config_module).update(is_installed=bool, get_installed_path=_package_folder)


def _package_folder(name: str) -> Path:
    """mmengine passes the distribution's name, and `mmaction2` is imported as `mmaction`."""
    return Path(importlib.import_module(name.removesuffix("2")).__path__[0])
