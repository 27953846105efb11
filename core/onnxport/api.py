"""The Python API. Keyword arguments are the command line's flags, with `_` for `-`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeGuard

from onnxport._support.context import RunContext
from onnxport._support.files.labels import read_labels
from onnxport.building.weights.loader import load_weights
from onnxport.errors import InputError, OnnxportError, brief
from onnxport.hookspec import hookimpl
from onnxport.host import discovery
from onnxport.host.host import CONSTANTS, Host
from onnxport.options import Options
from onnxport.pipeline import recipe
from onnxport.pipeline.recipe import Recipe
from onnxport.pipeline.runs import Progress, execute, options_of, run_recipe
from onnxport.result import Result
from onnxport.spec import Measure, Model

if TYPE_CHECKING:
    from torch import nn

    from onnxport.evaluating.evaluation import Evaluation


class _Dataset(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


Examples: TypeAlias = str | Path | Iterable[Any] | _Dataset
Labels: TypeAlias = str | Path | Iterable[str] | Mapping[int, str] | Mapping[str, int]
Words: TypeAlias = str | Sequence[str]
_EXAMPLES = ("samples", "held_out", "data")


# The options are spelled out here and in `export`, since that is all that every editor can follow.
# A test holds both lists to `Options`.
def run(
    plugin: str | Path,
    *,
    output: str | Path | None = None,
    opset: int | None = None,
    dynamic: Words | None = None,
    static: bool | None = None,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    ignore_weights: Words | None = None,
    trust_pickle: bool | None = None,
    random_weights: bool | None = None,
    input_names: Words | None = None,
    output_names: Words | None = None,
    outputs: str | int | Sequence[str | int] | None = None,
    samples: Examples | None = None,
    pixels: Words | None = None,
    input_format: Literal["model", "uint8-nhwc"] | None = None,
    end_to_end: bool | None = None,
    precision: Literal["fp32", "fp16", "int8", "int4"] | None = None,
    quantization: Literal["auto", "static", "dynamic", "weights"] | None = None,
    symmetric: bool | None = None,
    measure: Measure | None = None,
    min_agreement: float | None = None,
    max_perplexity: float | None = None,
    held_out: Examples | None = None,
    data: Examples | None = None,
    max_drop: float | None = None,
    trials: int | None = None,
    device: str | None = None,
    provider: str | None = None,
    exporter: Literal["auto", "torchscript", "dynamo"] | None = None,
    optimize: bool | None = None,
    fuse: bool | None = None,
    verify: bool | None = None,
    seed: int | None = None,
    clobber: bool | None = None,
    tolerance: float | None = None,
    accept: Words | None = None,
    custom_ops: str | Path | Sequence[str | Path] | None = None,
    target: Words | None = None,
    forbid_op: Words | None = None,
    keep_failed: str | Path | None = None,
    triton: str | Path | None = None,
    report: str | Path | None = None,
    save_recipe: str | Path | None = None,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Export the model that `plugin` builds, verify it and write it.

    `plugin` is a name, a .py file, or a recipe's .yaml file, which the keywords override. Those are
    the flags of `onnxport run`, the plugin's own among them, and None leaves one unset. `samples`,
    `held_out` and `data` also take a DataLoader, a dataset, a list or a tensor. `progress` is
    called with the name of each step. Raises `InputError`, `ExportError` or `VerificationError`,
    and then leaves the output path as it was.
    """
    with _started(_options_among(locals()), progress) as (given, context):
        wanted = _recipe(plugin, with_plugins, given)
        return run_recipe(wanted, wanted.host(), context)


def export(
    model: nn.Module | Model,
    inputs: Any,
    path: str | Path,
    *,
    labels: Labels | None = None,
    opset: int | None = None,
    dynamic: Words | None = None,
    static: bool | None = None,
    weights: str | Path | None = None,
    weights_key: str | None = None,
    ignore_weights: Words | None = None,
    trust_pickle: bool | None = None,
    random_weights: bool | None = None,
    input_names: Words | None = None,
    output_names: Words | None = None,
    outputs: str | int | Sequence[str | int] | None = None,
    samples: Examples | None = None,
    pixels: Words | None = None,
    input_format: Literal["model", "uint8-nhwc"] | None = None,
    end_to_end: bool | None = None,
    precision: Literal["fp32", "fp16", "int8", "int4"] | None = None,
    quantization: Literal["auto", "static", "dynamic", "weights"] | None = None,
    symmetric: bool | None = None,
    measure: Measure | None = None,
    min_agreement: float | None = None,
    max_perplexity: float | None = None,
    held_out: Examples | None = None,
    data: Examples | None = None,
    max_drop: float | None = None,
    trials: int | None = None,
    device: str | None = None,
    provider: str | None = None,
    exporter: Literal["auto", "torchscript", "dynamo"] | None = None,
    optimize: bool | None = None,
    fuse: bool | None = None,
    verify: bool | None = None,
    seed: int | None = None,
    clobber: bool | None = None,
    tolerance: float | None = None,
    accept: Words | None = None,
    custom_ops: str | Path | Sequence[str | Path] | None = None,
    target: Words | None = None,
    forbid_op: Words | None = None,
    keep_failed: str | Path | None = None,
    triton: str | Path | None = None,
    report: str | Path | None = None,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Export a model in memory, verify the file and write it. The model is left as it was.

    `inputs` is one argument of `forward`, a tuple of them, a dict of them by name, or an `Inputs`.
    Arguments may nest in dicts, lists, tuples and dataclasses. Each tensor, array or `Input` in
    them becomes an input of the file, and all else is a constant. `labels` name the classes: a
    list, a dict or a file. The other keywords are those of `run`.
    """
    chosen = _options_among(locals()) | {"output": path}
    host = _host_of(model, inputs, with_plugins, chosen, labels)
    with _started(chosen, progress) as (given, context):
        context.files_read += [Path(labels)] if _is_path(labels) else []
        return execute(host, host.options_class._parse(given), context)


def verify(
    path: str | Path,
    plugin: str | Path | nn.Module | Model,
    inputs: Any = None,
    *,
    samples: Examples | None = None,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Compare an ONNX file, made by any tool, with a model. Raises `VerificationError` if wrong.

    `plugin` builds the model, as for `run`. Or it is the model itself, with its `inputs` as for
    `export`, and is left as it was.
    """
    with _started(options | {"samples": samples}, progress) as (given, context):
        if _is_path(plugin):
            wanted = _recipe(plugin, with_plugins, given | {"inputs": inputs})
            return run_recipe(wanted, wanted.host(), context, Path(path))
        if inputs is None:
            raise _needs_example("verify(path, model, example)")
        host = _host_of(plugin, inputs, with_plugins, given)
        return execute(host, host.options_class._parse(given), context, Path(path))


def evaluate(
    *files: str | Path | Iterable[str | Path],
    data: Examples | None = None,
    model: nn.Module | Model | str | None = None,
    inputs: Any = None,
    plugin: str | Path | None = None,
    labels: Labels | None = None,
    threads: int = 0,
    report: str | Path | None = None,
    with_plugins: Sequence[str | Path] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Evaluation:
    """Measure each ONNX file on labelled data, and compare it with the first.

    `data` is a path, a DataLoader, a dataset, a list, or a tuple of all inputs and all labels.
    PyTorch is the first row, given a `model` in memory with its `inputs` as for `export`, or a
    `plugin` with its options as for `run`. `labels` name the classes as the data does.
    """
    from onnxport.pipeline import evaluation

    paths, names, host, folder = _paths_among(files), _names(labels), None, Path()
    with _started(options | {"data": data}, progress) as (given, context):
        found = given.pop("data")
        if plugin:
            if not (model is None or _is_path(model)):
                raise InputError("A model in memory needs no plugin.", "Drop one of them.")
            wanted = _recipe(plugin, with_plugins, given | {"model": model, "inputs": inputs})
            host, folder = wanted.host(), wanted.folder
            parsed = options_of(wanted, host)
        elif model is not None:
            if inputs is None:
                raise _needs_example("evaluate(..., model=model, inputs=example)")
            host = _host_of(model, inputs, with_plugins, given)
            parsed = host.options_class._parse(given)
        else:
            parsed = Options._parse(given)
        if not (found := found or (parsed.data and folder / parsed.data)):
            raise InputError("data is required.", 'Write: evaluate("net.onnx", data=...)')
        return evaluation.evaluate(
            *(paths, Path(found), host, parsed, context),
            folder=folder,
            threads=threads,
            labels=names or None,
            report=Path(report) if report else None,
        )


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

    with _started(options | {"precision": precision, "output": output}, progress) as (given, run):
        return quantizing.quantize(Path(path), Options._parse(given), run)


def _options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = [name for name in Options.model_fields if arguments.get(name) is not None]
    return {**{name: arguments[name] for name in given}, **arguments["options"]}


def _is_path(value: Any) -> TypeGuard[str | Path]:
    return isinstance(value, str | os.PathLike)


@contextmanager
def _started(
    options: dict[str, Any], progress: Progress | None
) -> Iterator[tuple[dict[str, Any], RunContext]]:
    """Yield the options, with temporary paths for any examples in memory, and the run's context."""
    data, held_out = options.get("data"), options.get("held_out")
    if options.get("samples") is data and not _is_path(data) and held_out is None:
        # The gate then takes its samples from the data. An iterator could not be read twice.
        options = {name: value for name, value in options.items() if name != "samples"}
    run, given = RunContext(progress), {name: options.get(name) for name in _EXAMPLES}
    if not (held := {n: v for n, v in given.items() if not (v is None or _is_path(v))}):
        yield options, run
        return
    if options.get("save_recipe"):
        raise InputError(f"A recipe cannot hold {next(iter(held))} from memory.", "Give a path.")
    from onnxport.in_memory.staging import as_files

    with as_files(held, Options._parse({"seed": options.get("seed")}).seed, run) as paths:
        yield options | paths, run


def _paths_among(files: Iterable[Any]) -> list[Path]:
    many = (list, tuple, Iterator)
    paths = [one for file in files for one in (file if isinstance(file, many) else [file])]
    if others := [type(path).__name__ for path in paths if not _is_path(path)]:
        raise InputError(
            f"The files must be paths, and one is of the type {others[0]}.",
            'Write: evaluate("net.onnx", data=data, model=model, inputs=example)',
        )
    return list(map(Path, paths))


def _names(labels: Labels | None) -> list[str] | dict[int, str]:
    """Return the names of the classes, as a list or by id."""
    if _is_path(labels):
        return read_labels(Path(labels))
    if not isinstance(labels, Mapping):
        if isinstance(labels, set | frozenset) or not isinstance(labels, Iterable | None):
            raise InputError("labels must name the classes in order.", "Give a list of names.")
        return [] if labels is None else list(map(str, labels))
    pairs = [(k, v) if isinstance(v, str) else (v, k) for k, v in labels.items()]
    by_id = {int(str(index)): str(name) for index, name in pairs if str(index).isdecimal()}
    if len(by_id) < len(pairs):
        raise InputError("labels must give each class its own id.", "Number them from 0.")
    return by_id


def _needs_example(call: str) -> InputError:
    return InputError("A model in memory needs an example of its inputs.", f"Write: {call}")


def _recipe(plugin: str | Path, others: Sequence[str | Path], options: dict[str, Any]) -> Recipe:
    is_file = str(plugin).lower().endswith(recipe.SUFFIXES)
    name, file = (None, Path(plugin)) if is_file else (str(plugin), None)
    return recipe.from_arguments(file, name, list(map(str, others)), options)


def _host_of(
    model: Any,
    inputs: Any,
    others: Sequence[str | Path],
    options: Mapping[str, Any],
    labels: Labels | None = None,
) -> Host:
    if options.get("save_recipe"):
        raise InputError("A model in memory cannot be saved as a recipe.", "Use onnxport.run.")
    if names := _names(labels):
        model = replace(model if isinstance(model, Model) else Model(model), labels=names)
    return Host(_in_memory(model, inputs), [discovery.load(str(name)) for name in others])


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
