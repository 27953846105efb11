"""Imports the user's own files, and undoes what that did to the interpreter."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType

from onnxport._support import context
from onnxport.errors import InputError, OnnxportError, brief


def import_code(source: str | Path) -> ModuleType:
    """Import a Python file, a package's folder or a module by name.

    A file can import its siblings, and a module may be in the working directory. `sys.path` and
    `sys.modules` are put back when the run ends.
    """
    text = str(source)
    is_path = isinstance(source, Path) or text.lower().endswith(".py") or os.sep in text
    if is_path and not Path(text).exists():
        raise InputError(f"{text} does not exist.", "Check the path.")
    importlib.invalidate_caches()
    sys.path.append(str(Path.cwd()))
    try:
        with chdir(Path.cwd()):  # scripts change it, and the user's paths start from it
            return _import_path(Path(text).resolve()) if is_path else importlib.import_module(text)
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
            'Mend it, and keep script code under `if __name__ == "__main__":`.',
        ) from error


def _import_path(path: Path) -> ModuleType:
    context.file_read(path)
    parts, root = [path.stem], path.parent
    while (root / "__init__.py").exists():
        parts.insert(0, root.name)
        root = root.parent
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent)])
    if path.is_dir() or len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # A file may be named like a module that is already imported, and must not replace it.
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    loader = _FreshLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _FreshLoader(importlib.machinery.SourceFileLoader):
    """Skips cached bytecode, which misses an edit made within the same second."""

    def exec_module(self, module: ModuleType) -> None:
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


@contextmanager
def imports_restored(folders: Sequence[Path] = ()) -> Iterator[None]:
    """Forget `folders`, those added to `sys.path` inside, and the modules that came from them."""
    path, modules = list(sys.path), set(sys.modules)
    sys.path[:0] = map(str, folders)
    try:
        yield
    finally:
        added = {Path(entry) for entry in sys.path if entry not in path}
        sys.path[:] = path
        fresh = set(sys.modules) - modules if added else set()
        roots = {name for name in fresh if "." not in name and _folder(sys.modules[name]) in added}
        for name in fresh:
            if name.partition(".")[0] in roots:
                del sys.modules[name]


def _folder(module: ModuleType) -> Path | None:
    """The entry of `sys.path` in which a top-level module was found."""
    attributes = getattr(module, "__dict__", {})
    location = next(iter(attributes.get("__path__") or []), None) or attributes.get("__file__")
    return Path(location).parent if isinstance(location, str) else None
