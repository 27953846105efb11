"""Values that users type: KEY=VALUE pairs, and JSON or YAML files."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from onnxport import journal
from onnxport.errors import InputError, brief


class _Loader(yaml.SafeLoader):
    """YAML 1.1 takes `1e-3` for text. People mean a number."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_assignments(pairs: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is a Python or JSON literal, or else text."""
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{pair!r} is not KEY=VALUE.", "Write it like num_classes=10.")
        values[key.strip()] = _literal(text.strip())
    return values


def _literal(text: str) -> Any:
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def read_settings(path: Path) -> dict[str, Any]:
    """Read a mapping from a JSON or YAML file, in any of the encodings that editors write."""
    journal.file_read(path)
    try:
        data = path.read_bytes()
        is_json = path.suffix.lower() == ".json"
        settings = json.loads(data) if is_json else yaml.load(data, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {brief(error)}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} does not hold names and their values.")
    return settings
