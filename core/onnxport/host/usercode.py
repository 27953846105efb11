"""Imports the user's own files."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from contextlib import chdir
from pathlib import Path
from types import ModuleType

from onnxport._support import context
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.host.usermodules import (
    FreshLoader,
    add_user_folder,
    read_source,
    without_undecodable_bytes,
)

_first_seen: dict[str, tuple[object, bytes]] = {}
"""By file: the spec of the module that `import_code` returned for it, and the source then."""


def import_code(source: str | Path) -> ModuleType:
    """Import a Python file, a package's folder or a module by name.

    A file can import its siblings, and a module may be in the working directory. When the run
    ends, `sys.path` is put back, and the next run sees any edits to the files that this one
    imported.
    """
    text = str(source)
    has_folder = Path(text).name != text
    is_path = isinstance(source, Path) or has_folder or Path(text).suffix.lower() == ".py"
    if is_path and not Path(text).exists():
        raise InputError(f"{text} does not exist.", "Check the path.")
    importlib.invalidate_caches()
    sys.path.append(str(Path.cwd()))
    try:
        # A script may change the working directory, which the user's relative paths depend on.
        with chdir(Path.cwd()):
            module = (
                _import_path(Path(text).resolve()) if is_path else importlib.import_module(text)
            )
    except OnnxportError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {text}: there is no module named {error.name}.",
            "Install the package that provides it, or add its folder to PYTHONPATH.",
        ) from error
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
        raise InputError(
            f"Importing {text} failed: {brief(error)}{where}",
            'Fix it, and keep script code under `if __name__ == "__main__":`.',
        ) from error
    _notice_if_outdated(module)
    return module


def _notice_if_outdated(module: ModuleType) -> None:
    """Give a notice if the module was edited after the caller imported it, and so is stale."""
    file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
    if not file or Path(file).suffix != ".py":
        return
    source = read_source(Path(file))
    # Importing or reloading a module gives it a new spec.
    if file not in _first_seen or _first_seen[file][0] is not spec:
        _first_seen[file] = spec, source
    elif _first_seen[file][1] != source:
        context.notice(
            f"{Path(file).name} was edited after your program imported it, so its old code is "
            "used. Reload it with importlib.reload, or start a new process."
        )


def _import_path(path: Path) -> ModuleType:
    context.file_read(path)
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").exists():
        parts.insert(0, root.name)
        root = root.parent
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    add_user_folder(root)
    add_user_folder(path.parent)
    if path.is_dir() or len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = without_undecodable_bytes(path.stem.replace(".", "_"))
    # A file may be named like a module that is already imported, and must not replace it.
    while name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
        name += "_"
    loader = FreshLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
