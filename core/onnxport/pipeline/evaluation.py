"""`onnxport eval`: files, and the model that they came from, measured on labelled data."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir
from dataclasses import replace
from pathlib import Path

from onnxport._runner import errors, network
from onnxport._support import context
from onnxport._support.files import replacing
from onnxport._support.files.labels import read_labels
from onnxport.errors import InputError
from onnxport.evaluating.comparing import compare
from onnxport.evaluating.evaluation import Evaluation
from onnxport.evaluating.models import Model, from_file, with_labels, with_steps
from onnxport.host.environment import surroundings_restored
from onnxport.host.host import Host
from onnxport.host.usercode import imports_restored
from onnxport.options import Options, is_html
from onnxport.runtimes.onnx_runtime import provider_named
from onnxport.spec import Array

_MOST_THREADS = 1024


def evaluate(
    files: Sequence[Path],
    data: Path,
    host: Host | None,
    options: Options,
    run: context.RunContext | None = None,
    *,
    folder: Path = Path(),
    threads: int = 0,
    labels: Path | Sequence[str] | Mapping[int, str] | None = None,
    report: Path | None = None,
) -> Evaluation:
    """Measure each file, and first the model if there is a `host`, which builds it in `folder`.

    `threads` of 0 means one for each core. `labels` name the models' classes as the data does.
    """
    if not (files or host):
        raise InputError("No file was named.", "Write: onnxport eval FILE... --data PATH")
    if not 0 <= threads <= _MOST_THREADS:
        raise InputError(f"--threads goes from 0 to {_MOST_THREADS}.")
    if not data.exists():
        raise InputError(f"The data at {data} do not exist.", "Check the path.")
    if report:
        replacing.require_writable(report, "--report")
        replacing.require_replaceable_file(report, "--report", "a report", replacing.is_report)
    with context.recording(run or context.RunContext()) as run, ExitStack() as stack:
        names = read_labels(labels) if isinstance(labels, Path) else labels
        provider = provider_named(options.provider)
        try:
            models = [from_file(path, provider, threads) for path in files]
            if host:
                stack.enter_context(surroundings_restored())
                stack.enter_context(imports_restored(host.folders))
                may_keep_state = not models or any(one.calls.state for one in models)
                with chdir(folder):
                    models.insert(0, _model(host, options, threads, may_keep_state, stack))
                if not models[0].steps:
                    models[0] = _with_sizes_of([one.calls for one in models[1:]], models[0])
            models = with_steps(models)
            if names:
                models = [with_labels(one, names) for one in models]
            found: Evaluation = run.as_shown(replace(compare(models, data), notices=run.notices))
        except errors.RunnerError as error:
            raise InputError(str(error)) from error
    if report:
        replacing.require_distinct([report], run.files_read)
        text = found.html() if is_html(report) else json.dumps(found.to_dict(), indent=2) + "\n"
        with replacing.replacing_file(report) as stream:
            stream.write(text.encode())
    return found


def _with_sizes_of(files: Sequence[network.Network], model: Model) -> Model:
    """Let the model take the sizes of the first file like it, and not only those of its example."""

    def kinds(tensors: Sequence[network.Tensor]) -> list[tuple[int, bool]]:
        return [(len(tensor.shape), tensor.dtype.startswith("float")) for tensor in tensors]

    own = model.calls.inputs
    for file in files:
        by_name = {tensor.name: tensor for tensor in file.inputs}
        is_named = all(tensor.name in by_name for tensor in own)
        wanted = [by_name[tensor.name] for tensor in own] if is_named else file.inputs
        if kinds(own) == kinds(wanted):
            inputs = [replace(a, shape=b.shape) for a, b in zip(own, wanted, strict=True)]
            return replace(model, calls=replace(model.calls, inputs=inputs, ranges=file.ranges))
    return model


def _model(
    host: Host, options: Options, threads: int, may_keep_state: bool, stack: ExitStack
) -> Model:
    """Build the plugin's model with each of its parts. It lasts until the stack is closed."""
    import torch

    from onnxport.building.model.device import moved_to, require_device
    from onnxport.building.prepared import PreparedModel, prepare_model

    require_device(options.device)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads or torch.get_num_threads())

    def calls_of(model: PreparedModel) -> network.Network:
        stack.enter_context(moved_to(model.device, model.program))
        # Watching each operator for a GPU's name slows PyTorch, so only a model that needs it pays.
        model.program.redirects_gpu_code = False
        try:
            results: Sequence[Array] = model.run(model.example_inputs())
        except Exception:
            model.program.redirects_gpu_code = True
            results = model.run(model.example_inputs())
        # Sizes may follow those of the inputs, but the number of classes does not.
        outputs = [
            network.Tensor(
                name,
                a.dtype.name,
                [None, a.shape[1]] if a.ndim == 2 and is_fixed(model) else [None] * a.ndim,
            )
            for name, a in zip(model.output_names, results, strict=True)
        ]
        return replace(model.network, outputs=outputs, infer=model.run, batch=1)

    def is_fixed(model: PreparedModel) -> bool:
        return bool(model.steps and model.steps.pipeline.steps[-1].kind == "classify")

    host = host.with_parts(options) if host.implements("list_parts") else host
    calls, weights = None, dict[int, int]()
    for part in [host.for_part(name) for name in host.parts] or [host]:
        model = stack.enter_context(prepare_model(part, options))
        calls = replace(calls_of(model), upstream=calls)
        tensors = (*model.program.parameters(), *model.program.buffers())
        weights |= {id(tensor): tensor.nbytes for tensor in tensors}
    assert calls is not None
    steps = model.steps.pipeline if model.steps else None
    reset = model.snapshot.restore if may_keep_state and not model.is_part else None
    if reset:
        reset()
    return Model("PyTorch", sum(weights.values()), calls, steps, model.metadata, reset)
