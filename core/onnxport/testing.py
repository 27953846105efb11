"""The conformance kit: `check_plugin` holds a plugin to the rules of the hooks."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from onnxport import api
from onnxport._support import children, context
from onnxport._support.arrays import ArrayStore
from onnxport._torch.dispatch import active_function_modes
from onnxport.answers.generated import write_raw_files
from onnxport.building.inputs.describe import plan_for
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, nearest_allowed
from onnxport.building.model.inference import seeded
from onnxport.building.prepared import PreparedModel, prepare_model
from onnxport.comparing.compare import TOLERANCE, Comparison
from onnxport.errors import OnnxportError, brief, listing
from onnxport.host.discovery import heavy_imports_of
from onnxport.host.host import Host
from onnxport.host.usercode import imports_restored
from onnxport.options import Options
from onnxport.probing.prober import Prober
from onnxport.probing.soundness import add_first_probes, output_scales
from onnxport.result import Result
from onnxport.spec import Feed

__all__ = ["check_plugin"]

_IMPORT_SECONDS = 300


def check_plugin(
    plugin: str | Path, *, with_plugins: Sequence[str | Path] = (), **options: Any
) -> Result:
    """Check a plugin against the rules of the hooks, and return the result of an export with it.

    It takes the arguments of `onnxport.run`, writes into a temporary folder, and raises
    `AssertionError` with the rule that is broken. To check a plugin that builds no model, name it
    in `with_plugins`.
    """
    try:
        host = Host.load(plugin, with_plugins)
        for name in (plugin, *with_plugins):
            _require_quick_import(str(name))
        parsed = host.options_class._parse(options)
        with tempfile.TemporaryDirectory(prefix="onnxport-") as folder:
            with context.recording(context.RunContext()), imports_restored(host.folders):
                parts: Sequence[str | None] = host.with_parts(parsed).parts
                for part in parts or [None]:
                    with prepare_model(host.for_part(part), parsed) as model:
                        _require_inputs_follow(model, host, parsed)
                        if model.patch:
                            _require_harmless_patch(model, parsed, ArrayStore(Path(folder)))
            checks_answers = _can_check_answers(model)
            if checks_answers and not (parsed.samples or model.built.generates_samples):
                options["samples"] = _generated_files(model, Path(folder, "raw"))
            options["output"] = Path(folder) / "model.onnx"
            result = api.run(plugin, with_plugins=with_plugins, **options)
            if checks_answers and (answers := result.answers) and not answers.checked:
                is_excused = not answers.raw_files or "a step is missing" in answers.not_checked
                _require(
                    is_excused, f"infer_with_framework checked no answer: {answers.not_checked}."
                )
            return result
    except OnnxportError as error:
        raise AssertionError(str(error)) from error


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def _can_check_answers(model: PreparedModel) -> bool:
    steps = model.steps
    has_hook = model.infer_with_framework is not None
    return bool(has_hook and steps and steps.pipeline.can_prepare and not steps.unlike_framework)


def _generated_files(model: PreparedModel, folder: Path) -> Path | None:
    assert model.steps is not None
    return folder if write_raw_files(model.steps.pipeline.steps[0].to_dict(), folder) else None


def _require_quick_import(name: str) -> None:
    with children.Child(partial(heavy_imports_of, name), fork=False, log=children.NOWHERE) as child:
        try:
            heavy = ", ".join(child.result(_IMPORT_SECONDS))
        except Exception as error:
            complaint = f"The plugin {name} does not import in a new process: {brief(error)}"
            raise AssertionError(complaint) from error
    _require(
        not heavy, f"Importing the plugin {name} imports {heavy}. Import that inside the hooks."
    )


def _require_inputs_follow(model: PreparedModel, host: Host, options: Options) -> None:
    """Check that the inputs depend on the seed alone, and that their shapes are stable.

    `draw` itself refuses a sampler that returns another shape than it was asked for.
    """
    plan, usual = model.plan, model.sizes
    for sizes in [
        usual,
        *(usual | {n: nearest_allowed(a, 2 * usual[n] + 1)} for n, a in plan.axes.items()),
    ]:
        first = _drawn(plan, sizes, 1, global_seed=1)
        _require(
            _same(first, _drawn(plan, sizes, 1, global_seed=2)),
            "One seed gives two sets of inputs. The sampler must draw from its `rng` alone.",
        )
        _require(
            not _same(first, _drawn(plan, sizes, 2, global_seed=1)),
            "Two seeds give the same inputs. The sampler must use what is drawn, or its `rng`.",
        )
    again = [plan_for(host.make_dummy_inputs(options, model.built)) for _ in range(2)]
    _require(
        again[0].declared_shapes() == again[1].declared_shapes(),
        "make_dummy_inputs describes other shapes on each call.",
    )


def _drawn(plan: Plan, sizes: dict[str, int], seed: int, global_seed: int) -> Feed:
    with seeded(global_seed):
        return draw(plan, sizes, (seed,))


def _same(left: Feed, right: Feed) -> bool:
    return all(map(np.array_equal, left, right))


def _require_harmless_patch(model: PreparedModel, options: Options, store: ArrayStore) -> None:
    probes = Prober(model, store)
    add_first_probes(probes)
    for name, axis in model.plan.axes.items():
        probes.at(model.sizes | {name: nearest_allowed(axis, model.sizes[name] + axis.multiple)})
    comparison = Comparison(
        model.output_names, output_scales(probes), options.tolerance or TOLERANCE
    )
    weights = {name: tensor.clone() for name, tensor in model.program.model.named_parameters()}
    code, modes = _code(model), active_function_modes()
    try:
        with model.patched() as program:
            answers = [program.run(probe.feed) for probe in probes]
    except (RuntimeError, TypeError, AttributeError, ValueError) as error:
        raise AssertionError(f"The patched model fails: {brief(error)}") from error

    now = dict(model.program.model.named_parameters())
    written = [
        name for name, was in weights.items() if not torch.allclose(was, now[name], 0, 0, True)
    ]
    _require(
        not written,
        f"patch_for_export writes into the weights {listing(written)}. Replace them instead.",
    )
    after = _code(model)
    left = [name for name in code if after.get(name) is not code[name]]
    if active_function_modes() != modes:
        left.append("a rewrite of calls")
    _require(not left, f"patch_for_export leaves {listing(left)} changed. Put that on `stack`.")
    for probe, actual in zip(probes, answers, strict=True):
        verdict = comparison.judge(probe.expected, actual, probes.reruns(probe))
        _require(verdict.passed, f"patch_for_export changes the outputs: {verdict.problem}.")


def _code(model: PreparedModel) -> dict[str, object]:
    """Return the functions and methods of torch and of the packages of the model's layers."""
    kinds = {kind for module in model.program.modules() for kind in type(module).__mro__}
    roots = {"torch", *(kind.__module__.partition(".")[0] for kind in kinds)}
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in roots]
    found: dict[str, object] = {}
    for module in (module for module in modules if type(module) is ModuleType):
        for name, value in list(vars(module).items()):
            if callable(value):
                found[f"{module.__name__}.{name}"] = value
            if issubclass(type(value), type) and value.__module__ == module.__name__:
                kinds.add(value)
    for kind in kinds:
        members = {name: v for base in reversed(kind.__mro__) for name, v in vars(base).items()}
        label = f"{kind.__module__}.{kind.__qualname__}"
        found |= {f"{label}.{name}": member for name, member in members.items() if callable(member)}
    return found
