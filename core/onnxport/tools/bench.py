"""`onnxport bench`: latency, throughput and size of files, and of the model that they came from."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxport._support import context
from onnxport.building.inputs.draw import draw
from onnxport.building.inputs.plan import Plan, require_within_limit
from onnxport.building.inputs.syntax import DTYPES
from onnxport.errors import InputError, brief
from onnxport.graph import metadata, opening, store
from onnxport.host.host import Host
from onnxport.options import Options
from onnxport.runtimes.onnx_runtime import OnnxRuntime, provider_named
from onnxport.runtimes.protocol import CannotLoad, InferenceFailed, active, time_calls
from onnxport.runtimes.targets.base import parse_target
from onnxport.runtimes.targets.target_process import starting
from onnxport.spec import Axis, Input, Inputs

if TYPE_CHECKING:
    from onnxport.building.prepared import PreparedModel

_WARM_UPS = 2
_FEWEST_CALLS = 10
_ROUNDS = 4

Timer = Callable[[float, int], list[float]]
"""Calls a model for some seconds, and at least so many times. Returns the time of each call."""


@dataclass(frozen=True)
class Settings:
    batches: Sequence[int]
    threads: Sequence[int]
    axes: Mapping[str, int]
    seconds: float
    """How long each row is timed."""


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    threads: int
    median_ms: float
    p95_ms: float
    per_second: float
    size_bytes: int
    calls: int
    target: str = ""
    """Empty for the installed ONNX Runtime, and for PyTorch."""


@dataclass(frozen=True)
class _Runner:
    name: str
    size_bytes: int
    plan: Plan
    prepare: Callable[[dict[str, int], int, ExitStack], Timer]
    """Makes a timer for these sizes and threads. What it starts lasts until the stack is closed."""
    target: str = ""
    is_end_to_end: bool = False


def measure(
    files: Sequence[Path], host: Host | None, options: Options, folder: Path, settings: Settings
) -> list[Row]:
    """Time each file, and the model if there is a `host`, which builds it in `folder`."""
    provider = provider_named(options.provider)
    for name in options.target:
        parse_target(name)
    runners = [runner for path in files for runner in _file(path, provider, options)]
    for name in settings.axes.keys() - {name for runner in runners for name in runner.plan.axes}:
        raise InputError(f"--axes {name}: no file has a free axis of that name.")
    with ExitStack() as stack:
        if host:
            from onnxport.building.model.device import require_device
            from onnxport.building.prepared import prepare_model

            require_device(options.device)
            with chdir(folder):
                model = _model(stack.enter_context(prepare_model(host, options)), stack)
            # The files' rows then hold the resizing and the answer, and the model's does not.
            has_steps = any(runner.is_end_to_end for runner in runners)
            runners.insert(0, replace(model, name="PyTorch, network only") if has_steps else model)
        # The files come last, so that the model is timed at their sizes.
        usual = {
            name: axis.size
            for runner in runners
            for name, axis in runner.plan.axes.items()
            if axis.size
        }
        rows = [
            row
            for batch in settings.batches
            for threads in settings.threads
            for row in _rows(runners, batch, threads, usual | dict(settings.axes), settings.seconds)
        ]
    return list({(row.name, row.target, row.batch, row.threads): row for row in rows}.values())


def _rows(
    runners: list[_Runner], batch: int, threads: int, axes: dict[str, int], seconds: float
) -> Iterator[Row]:
    """Time the runners in turns, so that a busy moment does not fall on one of them."""
    context.progress(f"Timing a batch of {batch} on {threads} threads")
    sizes = [_sizes(runner, batch, axes) for runner in runners]
    times: list[list[float]] = [[] for _ in runners]
    with ExitStack() as stack:
        timers = [_warm(r, at, threads, stack) for r, at in zip(runners, sizes, strict=True)]
        for _ in range(_ROUNDS):
            for timer, taken in zip(timers, times, strict=True):
                time.sleep(0.05)  # The last runner's threads keep spinning for a moment.
                taken += timer(seconds / _ROUNDS, math.ceil(_FEWEST_CALLS / _ROUNDS))
    for runner, at, taken in zip(runners, sizes, times, strict=True):
        rows = next(iter(runner.plan.shapes(at)[0]), 1)
        median, p95 = np.percentile(taken, [50, 95]) * 1000
        rate = rows * len(taken) / sum(taken)
        figures = median, p95, rate, runner.size_bytes, len(taken)
        yield Row(runner.name, rows, threads, *figures, runner.target)


def _sizes(runner: _Runner, batch: int, axes: dict[str, int]) -> dict[str, int]:
    """Return the size at which to time each dynamic axis. A fixed batch stays as it is."""
    first = next(iter(runner.plan.declared_shapes()[0]), None)
    sizes = {name: batch if name == first else axes.get(name, 0) for name in runner.plan.axes}
    if unknown := [f"{name}=N" for name, size in sizes.items() if not size]:
        raise InputError(
            f"{runner.name} does not say what sizes are typical.",
            f"Pass --axes {','.join(unknown)}",
        )
    require_within_limit(runner.plan, sizes)
    return sizes


def _warm(runner: _Runner, sizes: dict[str, int], threads: int, stack: ExitStack) -> Timer:
    timer = runner.prepare(sizes, threads, stack)
    try:
        timer(0, _WARM_UPS)
    except Exception as error:
        where = f" on --target {runner.target}" if runner.target else ""
        raise InputError(
            f"{runner.name} fails{where} on generated inputs of {runner.plan.shapes(sizes)}: "
            f"{error if isinstance(error, InferenceFailed) else brief(error)}",
            "Choose other --batches or --axes.",
        ) from error
    return timer


def _file(path: Path, provider: str, options: Options) -> list[_Runner]:
    """Return a file's runners: the installed ONNX Runtime, and each target."""
    model = opening.open_file(path)
    record = metadata.recorded(model)
    inputs, usual = {}, record.traced_sizes if record else {}
    for info in metadata.inputs_of(model, record):
        if info.dtype not in DTYPES:
            raise InputError(
                f"{path} takes a {info.dtype} as {info.name}, which cannot be generated."
            )
        names = [f"{info.name}_{i}" if dim == "?" else dim for i, dim in enumerate(info.shape)]
        shape = [_axis(dim, usual) if isinstance(dim, str) else dim for dim in names]
        # 0 and 1 are ids of every table, and fit a mask.
        inputs[info.name] = Input(shape, info.dtype, range=info.range or (0, 1))
    if not inputs:
        raise InputError(f"{path} has no inputs.")
    plan = Plan(Inputs(inputs), tuple(inputs))

    def in_onnx_runtime(sizes: dict[str, int], threads: int, stack: ExitStack) -> Timer:
        runtime = OnnxRuntime(provider, options.custom_ops, threads, keeps_memory=True, spins=True)
        stack.enter_context(active(runtime, path))
        return partial(runtime.time_calls, draw(plan, sizes, (options.seed,)))

    def on_target(name: str, sizes: dict[str, int], threads: int, stack: ExitStack) -> Timer:
        (target,) = stack.enter_context(starting([name], threads))
        if reason := target.info.why_not_run:
            raise InputError(f"--target {name} cannot be timed, as {reason}.", "Drop it.")
        try:
            target.activate(path)
        except CannotLoad as error:
            raise CannotLoad(
                f"{path} does not load on --target {name}: {error.message}",
                f"Export it with --target {name}, or drop that flag here.",
            ) from error
        return partial(target.time_calls, draw(plan, sizes, (options.seed,)))

    plain = _Runner(str(path), store.size_of(path, model), plan, in_onnx_runtime)
    plain = replace(plain, is_end_to_end=metadata.INTERFACE_KEY in metadata.facts(model))
    others = [replace(plain, prepare=partial(on_target, n), target=n) for n in options.target]
    return [plain, *others]


def _axis(name: str, usual: dict[str, int]) -> Axis:
    """Return the axis of that name, which is a sum if it reads like `past + tokens`."""
    terms = name.split(" + ")
    if not all(term in usual or term.isdecimal() for term in terms):
        return Axis(name, 0)
    first, *others = (
        Axis(term, usual[term]) if term in usual else Axis(term, int(term), dynamic=False)
        for term in terms
    )
    return sum(others, first)


def _model(model: PreparedModel, stack: ExitStack) -> _Runner:
    import torch

    from onnxport.building.model.device import moved_to

    stack.callback(torch.set_num_threads, torch.get_num_threads())

    def prepare(sizes: dict[str, int], threads: int, timing: ExitStack) -> Timer:
        torch.set_num_threads(threads)
        timing.enter_context(moved_to(model.device, model.program))
        call = partial(model.program.run, model.draw(sizes, 0), model.device)
        # Watching each operator for a GPU's name slows PyTorch, so only a model that needs it pays.
        model.program.redirects_gpu_code = False
        try:
            call()
        except Exception:
            model.program.redirects_gpu_code = True
        return partial(time_calls, call)

    size = sum(tensor.nbytes for tensor in (*model.program.parameters(), *model.program.buffers()))
    return _Runner("PyTorch", size, model.plan, prepare)
