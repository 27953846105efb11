"""Imports the user's own files, and keeps one run from seeing them as an earlier one left them.

Modules from a folder that a run added to `sys.path` are unloaded when that run ends. Those from
the working directory or a model file's folder, if it was on `sys.path` already, stay loaded,
since a framework's registry may refuse a class that is registered twice. They are unloaded before
the next run if any of their files has been edited. Installed packages, and modules that the caller
imported, are never unloaded.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import linecache
import re
import site
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from onnxport._support import context
from onnxport.errors import InputError, OnnxportError, brief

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


@dataclass
class _KeptModules:
    """The user's modules that earlier runs imported and left loaded."""

    working_directory: Path | None = None
    modules: dict[str, ModuleType] = field(default_factory=dict)
    sources: dict[Path, bytes] = field(default_factory=dict)

    def unload_if_stale(self) -> None:
        """Unload the modules if one was edited, or the working directory has changed.

        All go together, since an unchanged module may hold a class from an edited one.
        """
        is_edited = any(read_source(path) != source for path, source in self.sources.items())
        if is_edited or self.working_directory != Path.cwd():
            _unload([name for name, old in self.modules.items() if sys.modules.get(name) is old])
            self.modules.clear()
            self.sources.clear()
        self.working_directory = Path.cwd()


_kept = _KeptModules()
_finder: ContextVar[_UserModuleFinder | None] = ContextVar("user_module_finder", default=None)


@contextmanager
def imports_restored(folders: Sequence[Path] = ()) -> Iterator[None]:
    """Put `folders` on `sys.path`. On exit, restore it and unload the modules of added folders."""
    if _finder.get() is None:
        _kept.unload_if_stale()
    path_before, modules_before = list(sys.path), set(sys.modules)
    sys.path[:0] = map(str, folders)
    finder = _UserModuleFinder(path_before, {Path.cwd(), *folders})
    position = sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0
    sys.meta_path.insert(position, finder)
    token = _finder.set(finder)
    try:
        yield
    finally:
        _finder.reset(token)
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
        added = {Path(entry) for entry in sys.path if entry not in path_before}
        imported = set(sys.modules) - modules_before
        packages = {name for name in imported if "." not in name and _is_from(name, added)}
        sys.path[:] = path_before
        _unload([name for name in imported if name.partition(".")[0] in packages])
        if kept := {name: sys.modules[name] for name in finder.sources if name in sys.modules}:
            _kept.modules |= kept
            _kept.sources |= dict(finder.sources.values())


def add_user_folder(folder: Path) -> None:
    """Treat the modules in `folder` as the user's own, for the rest of this run."""
    if finder := _finder.get():
        finder.folders.add(folder)


def read_source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def without_undecodable_bytes(name: str) -> str:
    """Replace the characters of a name that are not valid UTF-8.

    Under an ASCII locale, a file name with an accent has such characters. The exporters pass the
    names of modules and source files to C++ code, which rejects them.
    """
    return re.sub("[\udc80-\udcff]", "_", name)


class FreshLoader(SourceFileLoader):
    """Notices an edit that Python's bytecode cache, which counts whole seconds, would miss."""

    def get_code(self, fullname: str) -> CodeType | None:
        path = Path(self.path)
        source = path.read_bytes()
        linecache.checkcache(self.path)
        if finder := _finder.get():
            finder.sources[fullname] = path, source
        if (name := without_undecodable_bytes(self.path)) != self.path:
            # No file has that name, so tracebacks and the trace analysis get its lines from here.
            lines = decode_source(source).splitlines(keepends=True)
            linecache.cache[name] = len(source), None, lines, name
            return self.source_to_code(source, name)
        cache, status = Path(cache_from_source(self.path)), path.stat()
        last_change = max(status.st_mtime_ns, status.st_ctime_ns)
        if cache.exists() and cache.stat().st_mtime_ns <= last_change:
            return self.source_to_code(source, self.path)
        return super().get_code(fullname)


class _UserModuleFinder:
    """Gives the user's modules a `FreshLoader`, and leaves all others to Python."""

    def __init__(self, path_before: Sequence[str], folders: set[Path]) -> None:
        self.folders = folders
        self.sources: dict[str, tuple[Path, bytes]] = {}
        """The file and the source of each module that was loaded."""
        self._path_before = path_before
        self._is_user_package: dict[str, bool] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if name != package:
            if package not in self._is_user_package:
                self._classify(package, _folder_of(sys.modules.get(package)))
            if not self._is_user_package[package]:
                return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or type(spec.loader) is not SourceFileLoader:
            return spec
        if name == package:
            is_package = spec.submodule_search_locations is not None
            self._classify(package, Path(spec.origin).parents[1 if is_package else 0])
        if self._is_user_package[package]:
            spec.loader = FreshLoader(name, spec.origin)
        return spec

    def _classify(self, package: str, folder: Path | None) -> None:
        added = [Path(entry) for entry in sys.path if entry not in self._path_before]
        user_folders = {known.resolve() for known in (*self.folders, *added)}
        self._is_user_package[package] = (
            folder is not None
            and folder.resolve() in user_folders
            and not _is_installed(package, folder)
        )


def _is_from(name: str, folders: set[Path]) -> bool:
    folder = _folder_of(sys.modules[name]) if folders else None
    return folder is not None and folder in folders and not _is_installed(name, folder)


def _is_installed(package: str, folder: Path) -> bool:
    """Return whether an installer put a package there, as `pip --target` can in any folder."""
    site_folders = [*site.getsitepackages(), site.getusersitepackages()]
    if package == "onnxport" or folder.resolve() in {Path(at).resolve() for at in site_folders}:
        return True
    return any(
        line.startswith((f"{package}/", f"{package}."))
        for distribution in importlib.metadata.distributions(path=[str(folder)])
        for line in (distribution.read_text("RECORD") or "").splitlines()
    )


def _folder_of(module: ModuleType | None) -> Path | None:
    """Return the entry of `sys.path` in which a top-level module was found."""
    attributes = getattr(module, "__dict__", {})
    try:
        location = next(iter(attributes.get("__path__") or []), None) or attributes.get("__file__")
    except TypeError:  # some libraries put other objects there
        return None
    return Path(location).parent if isinstance(location, str) else None


def _unload(names: Sequence[str]) -> None:
    modules = {name: sys.modules.pop(name) for name in names}
    # `from package import module` would still find it as an attribute of a package that stays.
    for name, module in modules.items():
        parent, _, attribute = name.rpartition(".")
        attributes = getattr(sys.modules.get(parent), "__dict__", {})
        if attributes.get(attribute) is module:
            attributes.pop(attribute, None)
