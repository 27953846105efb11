"""Refuses a model or a processor that was built as another class than its files name.

Where it may not run a model's own code, or finds none, transformers silently builds its stock class
for the model's type. The weights then load, and the answers are those of another model.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from onnxport import InputError, notice

if TYPE_CHECKING:
    from onnxport_transformers.source import Source

# For each auto class: its file, its section of processor_config.json, and the keys that name it.
_SAVED_IN = {
    "AutoTokenizer": ("tokenizer_config.json", "tokenizer", ["tokenizer_class"]),
    "AutoImageProcessor": (
        "preprocessor_config.json",
        "image_processor",
        ["image_processor_type", "feature_extractor_type"],
    ),
    "AutoFeatureExtractor": (
        "preprocessor_config.json",
        "feature_extractor",
        ["feature_extractor_type"],
    ),
}


def own_code_error(name: str, what: str = "code of its own") -> InputError:
    return InputError(
        f"{name} comes with {what}, which was not run.",
        "Read that code, and pass --trust-remote-code if you trust it.",
    )


def require_named_config(source: Source, config: Any) -> None:
    _is_built_from_auto_map(source, config, _auto_map(config).get("AutoConfig"))


def require_named_model(source: Source, model: Any, auto_class: str) -> None:
    if _is_built_from_auto_map(source, model, _auto_map(source.config).get(auto_class)):
        return
    saved_as = source.config.architectures or ()
    for key, path in _auto_map(source.config).items():
        is_saved_class = key.startswith("AutoModel") and path.rpartition(".")[2] in saved_as
        if is_saved_class and not _was_taken_in(source, model, [path]):
            raise InputError(
                f"{source.name} was saved from its own class {path}, which {auto_class} does not "
                f"build: config.json names it only for {key}.",
                f"Name it for {auto_class} under auto_map too, and pass --trust-remote-code.",
            )
    # The modules of sentence-transformers say what the model is, whichever class trained its body.
    if source.settings("modules.json") is None:
        require_known_architecture(source)


def require_known_architecture(source: Source) -> None:
    for name in source.config.architectures or ():
        if not _is_in_transformers(name):
            raise InputError(
                f"{source.name} was saved from the class {name}, which transformers does not have.",
                "Export that class with --plugin generic. If it computes what a class of "
                "transformers does, name that one under architectures in config.json.",
            )


def require_named_processor(source: Source, processor: Any, auto_class: str) -> None:
    file, section, keys = _SAVED_IN[auto_class]
    nested = (source.settings("processor_config.json") or {}).get(section)
    saved = nested or source.settings(file) or {}
    if not any(map(saved.get, keys)) and not saved.get("auto_map"):
        saved = source.settings("config.json") or {}
    auto_map = saved.get("auto_map") or {}
    # Old tokenizers have a bare list, and old image processors were feature extractors.
    if isinstance(auto_map, Mapping):
        old = auto_map.get("AutoFeatureExtractor") if auto_class == "AutoImageProcessor" else None
        auto_map = auto_map.get(auto_class, old)
    if _is_built_from_auto_map(source, processor, auto_map):
        return
    name = next(filter(None, map(saved.get, keys)), None)
    if name and not _is_in_transformers(name):
        raise InputError(
            f"{source.name} was saved with the class {name}, which transformers does not have.",
            f"If it does what a class of transformers does, name that one under {keys[0]} in "
            f"{file}. Or else save it after calling its register_for_auto_class().",
        )


def _is_built_from_auto_map(source: Source, built: Any, entry: Any) -> bool:
    """Return False if there is no such entry of an `auto_map`, and raise if it was passed over.

    An entry is a `module.Class`, or several of them for the backends.
    """
    paths = entry.values() if isinstance(entry, Mapping) else entry
    paths = [path for path in ([paths] if isinstance(paths, str) else paths or ()) if path]
    names = [path.rpartition(".")[2] for path in paths]
    if not names:
        return False
    actual, is_trusted = type(built).__name__, source.options.trust_remote_code
    has_the_name = _stem(actual) in map(_stem, names)
    if not (is_trusted or (has_the_name and _was_taken_in(source, built, paths))):
        raise own_code_error(source.name, f"code of its own for {names[-1]}")
    if not has_the_name:
        raise InputError(
            f"{source.name} names the class {names[-1]}, and transformers built {actual}.",
            "Export that class with --plugin generic.",
        )
    if not is_trusted:
        notice(
            f"The code that comes with {source.name} was not run, since transformers has classes "
            "of the same names. --trust-remote-code runs it in their place."
        )
    return True


def _was_taken_in(source: Source, built: Any, paths: list[str]) -> bool:
    """Whether the code is older than the stock class of its name, and so is no change to that one.

    Such a model needed a config class of its own, and its code cannot use the stock classes.
    """
    is_model = isinstance(built, transformers.PreTrainedModel)
    if is_model and "AutoConfig" not in _auto_map(source.config):
        return False
    home = type(built).__module__.split(".")
    family = {type(built).__name__}
    if home[:2] == ["transformers", "models"]:
        family |= {*sys.modules[".".join(home[:3])].__all__, ".".join(home[:3])}
    # A path with two hyphens is in another repository, which is not fetched without trust.
    files = [source.file(f"{path.rpartition('.')[0]}.py") for path in paths if "--" not in path]
    with source.loading("code"):
        return not any(family & _used_of_transformers(file) for file in files if file)


def _used_of_transformers(file: Path) -> set[str]:
    """Return the names and the packages of transformers that the code uses, without running it."""
    used = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("transformers"):
            package = ".".join(str(node.module).split(".")[:3])
            used |= {package, *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Attribute) and ast.unparse(node).startswith("transformers."):
            used.add(node.attr)
    return used


def _auto_map(config: Any) -> Mapping[str, Any]:
    return getattr(config, "auto_map", None) or {}


def _is_in_transformers(name: str) -> bool:
    return _stem(name) in _stock_classes()


@cache
def _stock_classes() -> set[str]:
    return set(map(_stem, dir(transformers)))


def _stem(name: str) -> str:
    """Return a class's name without what differs between backends and releases of transformers."""
    name = name.replace("FeatureExtractor", "ImageProcessor")
    name = name.replace("T5WithLMHeadModel", "T5ForConditionalGeneration")
    return re.sub("(Fast|Pil)$", "", name).lower()
