"""The folder of `--layout hub`: the names of its ONNX files, its configs and its tokenizer."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from onnxport import Folder, notice
from onnxport_transformers import texts
from onnxport_transformers.source import Source
from onnxport_transformers.tasks import SentenceTask, Task

Files = dict[str, bytes]

_DTYPES = {"fp32": "fp32", "fp16": "fp16", "int8": "int8", "int4": "q4"}
"""What transformers.js calls each precision, the most exact first."""
_DATA_SUFFIX = "_data"
_IMAGE_TASKS = ("image-classification", "image-feature-extraction", "object-detection")
_SENTENCE_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
_USUAL_PRIVATE_KEYS = ("_name_or_path", "name_or_path", "is_local", "local_files_only")
_PRIVATE_KEY = re.compile(
    r"_(file|path|dir|folder)s?$|^token$|secret|password"
    r"|(^|_)(access|api|auth|hf|hub|wandb)_?(key|token)$",
    re.IGNORECASE,
)
_PRIVATE_PLACE = re.compile(
    r"(~|\.\.?)?/[^\s/]+/|[A-Za-z]:[\\/]|\\\\\w|file:|(?!https?://[^@?]*$)\w+://"
)
"""A local path, or any address but a plain one on the web."""
_TEXT_KEY = re.compile(
    r"^(id2label|label2id|stop_strings)$|(^|_)(labels|prompts|template)$"
    r"|_tokens?(_decoder)?$|_to_id$"
)
"""Under these, anything that looks like a path is the model's own text."""


def folder_for(source: Source, task: Task) -> Folder:
    names = {"model": "model"}
    if task.has_encoder:
        names = {"encoder": "encoder_model", "decoder": "decoder_model_merged"}
    suffix = _suffix(_DTYPES[source.options.precision])
    config = _public(source.settings("config.json"), "config.json")
    files = _processor_files(source, task) | _copied(source, ["generation_config.json"])
    if getattr(source.config, "auto_map", None) and source.options.trust_remote_code:
        notice("The model's own code is not copied into the folder.")
    hashes = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    weights = source.commit or source.origin["sha256"]
    return Folder(
        {part: f"onnx/{name}{suffix}.onnx" for part, name in names.items()},
        identity=json.dumps([weights, task.name, config, hashes], sort_keys=True),
        side_files=lambda paths: files | {"config.json": _as_json(_for_js(config, paths))},
        data_suffix=_DATA_SUFFIX,
    )


def _suffix(dtype: str) -> str:
    return "" if dtype == "fp32" else f"_{dtype}"


def _for_js(config: dict[str, Any], paths: Sequence[str]) -> dict[str, Any]:
    """Tell transformers.js which files there are. In a browser it would look for `_quantized`."""
    names = [Path(path).name for path in paths]
    there = (
        dtype
        for dtype in _DTYPES.values()
        if any(name.endswith(f"model{_suffix(dtype)}.onnx") for name in names)
    )
    own: dict[str, Any] = {"dtype": next(there, "fp32")}
    if large := [name.removesuffix(_DATA_SUFFIX) for name in names if name.endswith(_DATA_SUFFIX)]:
        own["use_external_data_format"] = dict.fromkeys(large, 1)
    return config | {"transformers.js_config": own}


def _processor_files(source: Source, task: Task) -> Files:
    if isinstance(task, SentenceTask):
        return _sentence_files(source, task)
    files: Files = {}
    if task.name in (*_IMAGE_TASKS, "image-to-text"):
        load = partial(source.processor, "image processor", transformers.AutoImageProcessor)
        files = _saved(load(backend="pil").save_pretrained)
    elif task.name == "automatic-speech-recognition":
        extractor = source.processor("feature extractor", transformers.AutoFeatureExtractor)
        files = _saved(extractor.save_pretrained)
    files = {path: _as_json(_public(json.loads(data), path)) for path, data in files.items()}
    if task.name in _IMAGE_TASKS:
        return files
    return files | _tokenizer_files(texts.load_tokenizer(source))


def _sentence_files(source: Source, task: SentenceTask) -> Files:
    """Return the tokenizer and the modules, as sentence-transformers has loaded them."""
    part = task.build(source, None)
    model: Any = part.module.model
    # transformers.js and fastembed read no max_seq_length, and cut a text at the tokenizer's limit.
    cuts = (step["max_length"] for step in part.steps if step.get("truncates"))
    files = _tokenizer_files(model.tokenizer, next(cuts, model.max_seq_length))
    files |= _copied(source, _SENTENCE_FILES)
    if source.options.prompt_name is not None:
        # The graph may skip this prompt's tokens, so the clients must use the same one.
        settings = json.loads(files.get(name := "config_sentence_transformers.json", b"{}"))
        files[name] = _as_json(settings | {"default_prompt_name": model.default_prompt_name})
    for entry, module in zip(source.settings("modules.json") or (), model, strict=False):
        if folder := entry["path"]:
            # A Dense layer runs in the client, which needs its weights. They are never a pickle.
            saved = _saved(partial(module.save, safe_serialization=True))
            files |= {f"{folder}/{name}": data for name, data in saved.items()}
            # The library saves a newer form than the model came in, which older releases refuse.
            files |= _copied(source, [f"{folder}/config.json"])
    return files


def _tokenizer_files(tokenizer: Any, cut_at: int | None = None) -> Files:
    """Return the tokenizer that the answers were checked with, in a form that all clients read."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Each call leaves its own settings there, and they would be saved.
        backend.no_truncation()
        backend.no_padding()
    files = {n: data for n, data in _saved(tokenizer.save_pretrained).items() if ".jinja" not in n}
    if "tokenizer.json" not in files:
        notice("The tokenizer has no tokenizer.json, which transformers.js and fastembed need.")
    config = _public(json.loads(files["tokenizer_config.json"]), "tokenizer_config.json")
    if cut_at:
        config["model_max_length"] = cut_at
        config.pop("max_length", None)
    # transformers.js looks for the template only here.
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    config |= {"chat_template": template} if template else {}
    # The ONNX back end of sentence-transformers needs transformers 4, which knows only these.
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return files | {"tokenizer_config.json": _as_json(config)}


def _saved(save: Callable[[str], object]) -> Files:
    """Return the files that a function writes into the folder that it is given."""
    with tempfile.TemporaryDirectory(prefix="onnxport-") as folder:
        save(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _copied(source: Source, names: Sequence[str]) -> Files:
    """Return those of these JSON files that the model has."""
    found = {name: source.settings(name) for name in names}
    return {name: _as_json(_public(own, name)) for name, own in found.items() if own is not None}


def _public(settings: Any, file: str) -> Any:
    """Return the settings without local paths and access keys."""
    if isinstance(settings, list):
        return [_public(item, file) for item in settings]
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        if key in _USUAL_PRIVATE_KEYS:
            continue
        if _is_private(key, value):
            notice(f"{key} is left out of {file}, since it may be private.")
        else:
            kept[key] = value if _TEXT_KEY.search(key) else _public(value, file)
    return kept


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_private(key, item) for item in value)
    if not isinstance(value, str):
        return False
    return bool(
        _PRIVATE_KEY.search(key) or (_PRIVATE_PLACE.match(value) and not _TEXT_KEY.search(key))
    )


def _as_json(settings: Any) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()
