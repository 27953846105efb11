"""Reads the files that users give, within limits: JSON, YAML, zip files, and their lookalikes."""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import yaml

from onnxport._support import context
from onnxport.errors import InputError, brief

GET_IT_AGAIN = "Copy or download it again."
MAX_MEMBERS = 1_000_000
MAX_RATIO = 100
ALWAYS_ALLOWED_BYTES = 2**30
"""Up to this size any ratio is allowed, since masks and blank images compress very well."""
MAX_BYTES = 2**23
MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""Counted with YAML aliases expanded, since a few lines of those can stand for billions."""


def require_real_file(path: Path, what: str) -> bytes:
    """Return the first bytes of a file, or raise if it is empty, a web page or the like.

    `what` names the expected kind, such as "a checkpoint".
    """
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder, not {what}.", "Name the file in it.")
        with path.open("rb") as stream:
            head = stream.read(512)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    if not head:
        raise InputError(f"{path} is empty, not {what}.", GET_IT_AGAIN)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not {what}.", "Run: git lfs pull")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise InputError(f"{path} is a web page, not {what}.", "Download the file itself.")
    return head


def open_archive(path: Path) -> zipfile.ZipFile:
    """Open a zip file, after checking that it is safe to read whole.

    Its `extractall` writes nothing outside the folder. Raises `zipfile.BadZipFile` for any other
    kind of file.
    """
    archive = zipfile.ZipFile(path)
    members = archive.infolist()
    size = sum(member.file_size for member in members)
    if len(members) > MAX_MEMBERS or size > max(
        ALWAYS_ALLOWED_BYTES, MAX_RATIO * path.stat().st_size
    ):
        archive.close()
        raise InputError(
            f"{path} expands to {size / 1e9:.1f} GB in {len(members):,} files. The limit is "
            f"{MAX_RATIO} times its own size, in {MAX_MEMBERS:,} files.",
            "If you trust it, unpack it yourself, or save it without compression.",
        )
    return archive


class Located(dict[Any, Any]):
    """A YAML mapping that knows the line of each key."""

    lines: dict[Any, int]
    texts: dict[str, str]
    """Each scalar value as it is written, since YAML reads 1.10 as the number 1.1."""


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, path: Path, strict: bool) -> None:
        super().__init__(text)
        self.path, self.strict, self.depth = path, strict, 0
        self.extents: dict[int, tuple[int, int]] = {}
        """For each finished node, by id: how many values it expands to, and how deep they nest."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        _require_within_limits(self.path, 0, self.depth)
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.ScalarNode) and "\0" in node.value:
            raise InputError(f"{self.path} holds a null character.", "Remove it.")
        if is_alias and id(node) not in self.extents:
            raise InputError(f"{self.path} has an alias inside what it stands for.", "Remove it.")
        if not is_alias and node is not None:
            self.extents[id(node)] = self._extent(node)
            _require_within_limits(self.path, *self.extents[id(node)])
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
        extents = [self.extents[id(child)] for child in children]
        count = sum(count for count, _ in extents)
        return 1 + count, 1 + max((depth for _, depth in extents), default=0)

    def mapping(self, node: yaml.MappingNode) -> Any:
        if not self.strict:
            return self.construct_mapping(node, deep=True)
        lines: dict[Any, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise InputError(f"{self.path}, line {line}: {name} is given twice.", "Keep one.")
            lines[name] = line
        found = Located(self.construct_mapping(node, deep=True))
        found.lines = {str(key.value): key.start_mark.line + 1 for key, _ in node.value}
        plain = ((k, v) for k, v in node.value if isinstance(v, yaml.ScalarNode))
        found.texts = {str(key.value): value.value for key, value in plain}
        return found


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.mapping)
# YAML 1.1 takes `1e-3` for text. People mean a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _require_within_limits(path: Path, count: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise _too_deep(path)
    if count > MAX_VALUES:
        raise InputError(f"{path} expands to more than {MAX_VALUES:,} values.", "Split it.")


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} is nested more than {MAX_DEPTH} deep.", "Flatten it.")


def read_settings(path: Path) -> dict[str, Any]:
    """Read a mapping from a JSON or YAML file, in any of the encodings that editors write."""
    return read_mapping(path, strict=False)


def read_mapping(path: Path, strict: bool) -> dict[str, Any]:
    """Read a JSON or YAML file that holds names and their values.

    With `strict`, mappings are `Located`, and a repeated key is an error.
    """
    settings = parse_document(read_text(path), path, strict)
    if not isinstance(settings, dict):
        raise InputError(f"{path} does not hold names and their values.")
    return settings


def read_text(path: Path) -> str:
    context.file_read(path)
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES // 2**20} MB.", "Check the path.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16.", "Save it as UTF-8.") from error


def parse_document(text: str, path: Path, strict: bool = False) -> Any:
    try:
        is_json = path.suffix.lower() == ".json" and not strict
        return _from_json(text, path) if is_json else _from_yaml(text, path, strict)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.", fix) from error
    except (ValueError, KeyError, AttributeError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be parsed: {brief(error)}") from error


def _from_json(text: str, path: Path) -> Any:
    try:
        settings = json.loads(text)
    except RecursionError:
        raise _too_deep(path) from None
    level = [settings]
    for _ in range(MAX_DEPTH):
        level = [child for value in level for child in _children(value)]
    if level:
        raise _too_deep(path)
    return settings


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _from_yaml(text: str, path: Path, strict: bool) -> Any:
    try:
        return _Loader(text, path, strict).get_single_data()
    except yaml.scanner.ScannerError as error:
        # PyYAML rejects tabs outside quotes. Replacing them with spaces is safe, unless the
        # indentation mixes the two, in which case the width of a tab would be a guess.
        indents = set("".join(re.findall(r"^[ \t]+(?=[^\s#])", text, re.MULTILINE)))
        if "'\\t'" not in str(error.problem) or len(indents) > 1:
            raise
    return _Loader(text.replace("\t", "    "), path, strict).get_single_data()
