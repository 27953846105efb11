"""The Python API. Keyword arguments are the command line's flags, with `_` for `-`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onnxport._support.context import RunContext
from onnxport.building.weights.loader import load_weights
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.hookspec import hookimpl
from onnxport.host import discovery
from onnxport.host.host import CONSTANTS, Host
from onnxport.options import Options
from onnxport.pipeline import recipe
from onnxport.pipeline.recipe import Recipe
from onnxport.pipeline.runs import Progress, execute, run_recipe
from onnxport.result import Result
from onnxport.spec import Model

if TYPE_CHECKING:
    from torch import nn


def run(
    plugin: str | Path,
    *,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Export the model that `plugin` builds, verify it and write it.

    `plugin` is a name, a .py file, or a recipe's .yaml file, which the keywords override.
    `progress` is called with the name of each step. Raises `InputError`, `ExportError` or
    `VerificationError`, and then leaves the output path as it was.
    """
    wanted = _recipe(plugin, with_plugins, options)
    return run_recipe(wanted, wanted.host(), RunContext(progress))


def export(
    model: nn.Module | Model,
    inputs: Any,
    path: str | Path,
    *,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Export a model in memory, verify the file and write it. The model is left as it was.

    `inputs` is one argument of `forward`, a tuple of them, a dict of them by name, or an `Inputs`.
    Arguments may nest in dicts, lists, tuples and dataclasses. Each tensor, array or `Input` in
    them becomes an input of the file, and all else is a constant.
    """
    if options.get("save_recipe"):
        raise InputError("A model in memory cannot be saved as a recipe.", "Use onnxport.run.")
    host = Host(_in_memory(model, inputs), [discovery.load(str(name)) for name in with_plugins])
    return execute(
        host, host.options_class._parse({**options, "output": path}), RunContext(progress)
    )


def verify(
    path: str | Path,
    plugin: str | Path,
    *,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Compare an ONNX file, made by any tool, with the model that `plugin` builds."""
    wanted = _recipe(plugin, with_plugins, options)
    return run_recipe(wanted, wanted.host(), RunContext(progress), Path(path))


def quantize(
    path: str | Path,
    output: str | Path,
    *,
    precision: str = "int4",
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Make a language model's smaller file from its verified float32 one, without the model.

    The options are `samples`, `held_out`, `max_perplexity`, `min_agreement`, `trials`, `fuse`,
    `provider`, `seed`, `report` and `clobber`.
    """
    from onnxport.pipeline import quantizing

    parsed = Options._parse({**options, "precision": precision, "output": output})
    return quantizing.quantize(Path(path), parsed, RunContext(progress))


def _recipe(plugin: str | Path, others: Sequence[str | Path], options: dict[str, Any]) -> Recipe:
    is_file = str(plugin).lower().endswith(recipe.SUFFIXES)
    name, file = (None, Path(plugin)) if is_file else (str(plugin), None)
    return recipe.from_arguments(file, name, list(map(str, others)), options)


def _in_memory(given: nn.Module | Model, inputs: Any) -> discovery.Plugin:
    """Wrap a model and its inputs as a plugin, whose errors do not speak of a plugin."""
    model = given if isinstance(given, Model) else Model(given)

    @hookimpl
    def build_model(options: Options) -> Model:
        from torch import nn

        if not isinstance(model.module, nn.Module):
            is_class = isinstance(model.module, type)
            raise InputError(
                f"The model is a {'class' if is_class else type(model.module).__name__}, "
                "not a torch.nn.Module.",
                "Pass an instance of a module. A function can be the forward of a small one.",
            )
        if not (options.weights or options.random_weights):
            return model
        try:
            module = copy.deepcopy(model.module)
            load_weights(module, options)
        except OnnxportError:
            raise
        except Exception as error:
            raise InputError(
                f"Other weights cannot be put into a copy of the model: {brief(error)}",
                "Load them into the model yourself, and drop weights and random_weights.",
            ) from error
        return replace(model, module=module, untrained=())

    @hookimpl
    def make_dummy_inputs() -> Any:
        return (inputs,) if isinstance(inputs, CONSTANTS) else inputs

    module = ModuleType("export")
    vars(module).update(build_model=build_model, make_dummy_inputs=make_dummy_inputs)
    return discovery.Plugin("export", module)
