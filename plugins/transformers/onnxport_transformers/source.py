"""Finds a model on the hub or in a folder, and loads its pieces."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors

from onnxport import InputError, file_read
from onnxport_transformers import classes, experts
from onnxport_transformers.leftovers import require_none_left_over
from onnxport_transformers.options import Options

# Eager attention is plain arithmetic, and takes no shortcut for a mask without padding.
LOADING: dict[str, Any] = {
    "dtype": torch.float32,
    "attn_implementation": "eager",
    "experts_implementation": experts.IMPLEMENTATION,
}
NO_PROCESSOR = "Save it beside the model, or name the one that it was trained with in --processor."
_MODEL_FILE = r"(config|token|vocab|merges|modules|index).*\.(json|txt)$|\.(safetensors|bin|model)$"


@dataclass
class Source:
    options: Options
    name: str
    commit: str | None
    """None for a folder. Every file comes from this commit, even if its branch moves meanwhile."""
    missing_weights: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, options: Options) -> Source:
        folder = Path(options.model).expanduser()
        for name in filter(None, (options.model, options.processor)):
            for path in _model_files(Path(name).expanduser()):
                file_read(path.absolute())
        if folder.is_file():
            raise InputError(f"{folder} is a file.", "Name the folder that holds config.json.")
        if not (folder / "config.json").is_file():
            if (folder / "modules.json").is_file():
                raise InputError(
                    f"{folder} is a sentence-transformers model without a transformer at its top.",
                    "Export it with --plugin generic.",
                )
            if folder.is_dir():
                raise InputError(
                    f"{folder} has no config.json.", "Name the folder that save_pretrained wrote."
                )
            return cls(options, options.model, _commit_on_the_hub(options.model, options.revision))
        if options.revision:
            raise InputError(f"{folder} is a folder, which has no revisions.", "Drop --revision.")
        return cls(options, str(folder), None)

    @property
    def origin(self) -> dict[str, str]:
        if self.commit:
            return {"source": "hub", "name": self.name, "revision": self.commit}
        folder, digest = Path(self.name).resolve(), hashlib.sha256()
        files = _model_files(folder)
        for path in (p for p in files if p.match("*.safetensors") or p.match("pytorch_model*.bin")):
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return {"source": "folder", "name": folder.name, "sha256": digest.hexdigest()}

    @property
    def keywords(self) -> dict[str, Any]:
        return {"revision": self.commit, "trust_remote_code": self.options.trust_remote_code}

    @cached_property
    def config(self) -> Any:
        with self.loading("config", "Check config.json, or upgrade transformers."):
            config = transformers.AutoConfig.from_pretrained(self.name, **self.keywords)
        classes.require_named_config(self, config)
        return config

    def file(self, name: str) -> Path | None:
        """Fetch a file of the model. Returns None if it has no such file."""
        with self.loading(name):
            found = transformers.utils.cached_file(
                self.name, name, revision=self.commit, _raise_exceptions_for_missing_entries=False
            )
        return Path(found) if found else None

    def settings(self, name: str) -> Any:
        """The contents of a JSON file of the model, or None if it has no such file."""
        found = self.file(name)
        with self.loading(name):
            return json.loads(found.read_bytes()) if found else None

    def model(self, class_name: str) -> Any:
        """Load the model with that class of transformers, which is usually an auto class."""
        # transformers would pass over a damaged one, and generate without its settings.
        self.settings("generation_config.json")
        model, report = self._load(getattr(transformers, class_name))
        classes.require_named_model(self, model, class_name)
        self._require_weights_fit(model, report)
        return model

    def check_body(self, body: Any, auto_class: str) -> None:
        """Check the class and the weights of a model that sentence-transformers has loaded."""
        classes.require_named_model(self, body, auto_class)
        # That library does not tell which weights fitted, so they are loaded again.
        self._require_weights_fit(*self._load(type(body), config=body.config))

    def _load(self, model_class: Any, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        if self.settings("adapter_config.json") and not transformers.utils.is_peft_available():
            raise InputError(
                f"{self.name} has an adapter, which transformers leaves out without peft.",
                "Merge it with peft's merge_and_unload(), and save the result in a new folder.",
            )
        keywords |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with self.loading("weights"):
            return model_class.from_pretrained(self.name, **keywords, **LOADING, **self.keywords)

    def _require_weights_fit(self, model: Any, report: dict[str, Any]) -> None:
        if report["mismatched_keys"]:
            name, saved, wanted = min(report["mismatched_keys"])
            raise InputError(
                f"In {self.name}, {name} has the shape {list(saved)}, and the config asks for "
                f"{list(wanted)}.",
                "Check config.json.",
            )
        self.missing_weights = sorted(report["missing_keys"])
        body = f"{model.base_model_prefix}." if model.base_model is not model else ""
        head = [name for name in self.missing_weights if not name.startswith(body)]
        if head:
            raise InputError(
                f"{self.name} is not trained for this task: it has no {head[0]}.",
                "Name a model that is, or another --task.",
            )
        require_none_left_over(self, model, report["unexpected_keys"])

    def drop_untrained_pooler(self, model: Any) -> None:
        """An encoder runs its pooler even where nothing reads it, and a checkpoint may lack it."""
        for name, module in list(model.named_modules()):
            if f"{name}.pooler.dense.weight".removeprefix(".") in self.missing_weights:
                module.pooler = None

    @property
    def processor_home(self) -> Source:
        other = self.options.processor
        return replace(self, name=other, commit=None) if other else self

    def processor(self, what: str, auto_class: Any, **keywords: Any) -> Any:
        home = self.processor_home
        with home.loading(what, NO_PROCESSOR):
            processor = auto_class.from_pretrained(home.name, **keywords, **home.keywords)
        classes.require_named_processor(home, processor, auto_class.__name__)
        return processor

    @contextmanager
    def loading(self, what: str, fix: str = "Download or save the model again.") -> Iterator[None]:
        """The libraries raise errors of every type for a missing or damaged file."""
        try:
            yield
        except Exception as error:
            if "trust_remote_code" in str(error) and not self.options.trust_remote_code:
                raise classes.own_code_error(self.name) from error
            reason = str(error).strip().split("\n")[0].split(". ")[0].removesuffix(".")
            reason = reason.removesuffix(" from one of: ")
            fix = "Install what it names." if isinstance(error, ImportError) else fix
            raise InputError(f"Cannot load the {what} of {self.name}: {reason}.", fix) from error


def _model_files(folder: Path) -> list[Path]:
    """With those of modules, such as 2_Dense. The folder may also hold an earlier run's outputs."""
    found = [*folder.glob("*"), *folder.glob("[0-9]*_*/**/*")]
    return sorted(path for path in found if re.search(_MODEL_FILE, path.name))


def _commit_on_the_hub(name: str, revision: str | None) -> str:
    try:
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
    except errors.HFValidationError as error:
        raise InputError(f"There is no folder {name}.", "Check the path.") from error
    except errors.GatedRepoError as error:
        fix = "Accept its terms on the hub, and log in with: hf auth login"
        raise InputError(f"{name} is gated.", fix) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {revision}.", "Check --revision.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"{name} has no config.json.", "Name a model of transformers.") from error
    except Exception as error:
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if response is not None and response.status_code in (401, 403, 404):
            raise InputError(
                f"There is no folder {name}, and the hub gives you no such model.",
                "Check the name and --revision. For a private one, log in with: hf auth login",
            ) from error
        raise InputError(
            f"{name} is no folder and is not in the cache, and the hub cannot be reached.",
            "Check the network and HF_HUB_OFFLINE, or name a folder.",
        ) from error
    return Path(config).parent.name
