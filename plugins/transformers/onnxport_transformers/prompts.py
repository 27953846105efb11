"""The named prompts of a model of sentence-transformers, as a step that chooses one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxport import InputError, Reference, notice
from onnxport_transformers.part import Part, Preparation
from onnxport_transformers.references import one_or_pair

_MOST_LISTED = 6


def make_default(model: Any, name: str) -> None:
    """Make that prompt the model's default. An empty name stands for none."""
    if name and name not in model.prompts:
        fix = f"Choose from {_listed(list(model.prompts))}." if model.prompts else "Drop it."
        raise InputError(f"--prompt-name is {name!r}, and the model has no such prompt.", fix)
    model.default_prompt_name = name or None


def with_prompts(
    part: Part, model: Any, preparation: Preparation, answer: Callable[..., dict[str, Any]]
) -> Part:
    """Add the step that chooses a prompt, if the model has any. `answer` takes its keywords."""
    if not any(model.prompts.values()):
        return part
    prompts, default = model.prompts | {"": ""}, model.default_prompt_name or ""
    skipped = {name: _skipped(model, prompt) for name, prompt in prompts.items()}
    refused = [name for name in prompts if skipped[name] != skipped[default]]
    usable = {name: prompt for name, prompt in prompts.items() if name not in refused}
    _tell(usable, refused, default)

    def infer_with(name: str, path: Path) -> Reference:
        raw = preparation.read(path)
        ids = model.preprocess([one_or_pair(raw)], prompt=usable[name])["input_ids"].numpy()
        return Reference(ids, answer(raw, prompt_name=name) if name else answer(raw, prompt=""))

    def infer(path: Path) -> Reference:
        assert part.infer
        others = (name for name in usable if name != default)
        variants = [({"prompt_name": name}, partial(infer_with, name, path)) for name in others]
        return replace(part.infer(path), variants=variants)

    step = {"kind": "add_prompt", "names": list(usable), "prompts": list(usable.values())}
    step |= {"prompt_name": default, "refused": refused}
    return replace(part, steps=[part.steps[0], step, *part.steps[1:]], infer=infer)


def _skipped(model: Any, prompt: str) -> int:
    """Return how many tokens the pooling leaves out with this prompt. The graph fixes that."""
    if all(getattr(module, "include_prompt", True) for module in model.modules()):
        return 0
    return model.preprocess(["a"], prompt=prompt).get("prompt_length") or 0


def _tell(usable: dict[str, str], refused: list[str], default: str) -> None:
    if others := [name for name in usable if name and usable[name] != usable[default]]:
        usual = f"the prompt {default!r}" if usable[default] else "no prompt"
        notice(f"A text gets {usual}, unless the runner's --prompt-name is {_listed(others)}.")
    if named := list(filter(None, refused)):
        notice(
            f"The runner refuses the prompts {_listed(named)}: the pooling skips a prompt's "
            "tokens, and the file fixes their number. Export a file for each with --prompt-name."
        )


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED)
