"""`onnxport new-plugin`: writes a plugin's package from the templates in `scaffold/`."""

from __future__ import annotations

import re
import shutil
from importlib.resources import files
from pathlib import Path
from string import Template

from onnxport.errors import InputError
from onnxport.host import discovery
from onnxport.version import API_VERSION, __version__

_FILES = {
    "pyproject.toml.in": "pyproject.toml",
    "README.md.in": "README.md",
    "plugin.py.in": "$package/__init__.py",
    "model.py.in": "$package/model.py",
    "test.py.in": "tests/test_$package.py",
}


def write_plugin(name: str, folder: Path | None) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InputError(
            f"{name!r} cannot name a plugin.",
            "Use lower-case letters, digits and dashes, like my-net.",
        )
    if name in discovery.installed():
        raise InputError(f"A plugin named {name} is installed already.", "Choose another name.")
    folder = folder or Path(f"onnxport-{name}")
    package = f"onnxport_{name.replace('-', '_')}"
    words = {"name": name, "package": package, "version": __version__, "api": API_VERSION}
    is_new = not folder.exists()
    try:
        if not is_new and any(folder.iterdir()):
            raise InputError(f"{folder} exists and is not empty.", "Choose another with --folder.")
        for template, place in _FILES.items():
            path = folder / Template(place).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = files(__package__).joinpath("scaffold", template).read_text("utf-8")
            path.write_text(Template(text).substitute(words), "utf-8")
    except OSError as error:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise InputError(
            f"Cannot write {folder}: {error.strerror}.", "Choose another --folder."
        ) from error
    return folder
