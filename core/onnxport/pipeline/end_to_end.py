"""The stage of `--end-to-end`, for an export and for `onnxport verify`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from onnxport._runner import network, pipeline
from onnxport._support import context
from onnxport.answers.stage import raw_files
from onnxport.building.inputs.samples import Sample
from onnxport.end_to_end import lowering, wrapping
from onnxport.end_to_end.check import Case, MixesRows, WholeFileCheck, WrongAsAWhole, cases_for
from onnxport.errors import InputError, OnnxportError, VerificationError
from onnxport.graph import interface, metadata, store
from onnxport.graph.packing import ModelFile
from onnxport.options import Options
from onnxport.pipeline.run_setup import Conclusion, RunSetup
from onnxport.result import AxisInfo, EndToEnd, Result, WholeCheck
from onnxport.runtimes.onnx_runtime import OnnxRuntime
from onnxport.verifying.check import require_valid
from onnxport.verifying.operators import forbidden_operator

_WITHOUT = "Drop --end-to-end: onnxport-predict runs the steps around the plain file."
_USUAL_SIDE = 224
_SCALES_BY_THE_BATCH = "DynamicQuantizeLinear"


def require_possible(steps: pipeline.Pipeline | None, options: Options) -> None:
    """Raise if the steps cannot be put in a graph. It takes no time, so it precedes the export."""
    if steps is None:
        raise InputError(
            "--end-to-end needs to know how an image becomes the model's input.",
            "If it takes one image, say that with --pixels, as in --pixels imagenet",
        )
    if obstacle := lowering.obstacle(steps):
        raise InputError(f"--end-to-end cannot put {obstacle} in a graph.", _WITHOUT)
    if options.input_names or options.output_names:
        raise InputError(
            "An end-to-end file has fixed names for its inputs and outputs.",
            "Drop --input-names and --output-names, or --end-to-end.",
        )
    if options.opset < wrapping.OLDEST_OPSET:
        raise InputError(
            f"--end-to-end needs opset {wrapping.OLDEST_OPSET}, and the file has {options.opset}.",
            "Use a newer one, or drop --end-to-end.",
        )


def wrap(verified: Conclusion, samples: Sequence[Sample], setup: RunSetup) -> Conclusion:
    """Put the steps around the verified network, and check the whole file."""
    file, result = verified.file, verified.result
    assert file
    inner = file.graph()
    steps = metadata.recorded_steps(inner)
    assert steps
    if result.state:
        raise InputError("--end-to-end is not for a model that keeps state.", _WITHOUT)
    calls = _calls(result)
    mixes_rows = any(node.op_type == _SCALES_BY_THE_BATCH for node in store.nodes(inner))

    def attempt(in_turns: bool, has_float64: bool) -> Conclusion:
        context.progress("Putting the steps in the file")
        path = file.graph_path.with_name(f"end_to_end_{int(in_turns)}{int(has_float64)}.onnx")
        store.save(wrapping.wrapped(inner, steps, calls, in_turns, has_float64), path)
        whole = ModelFile.pack(path, setup.options.output_path())
        return _checked(replace(verified, file=whole), file.path, steps, in_turns, samples, setup)

    conclusion = attempt(in_turns := mixes_rows or not wrapping.takes_any_batch(steps, calls), True)
    if conclusion.error and isinstance(conclusion.error.__cause__, MixesRows) and not in_turns:
        conclusion = attempt(in_turns := True, True)
    # A target may lack float64. Without it a few resized pixels are a level off.
    return attempt(in_turns, False) if conclusion.error and setup.targets else conclusion


def verify(
    path: Path,
    graph: onnx.ModelProto,
    setup: RunSetup,
    verify_network: Callable[[Path], tuple[Conclusion, Sequence[Sample]]],
) -> Conclusion:
    """Verify the network that is cut out of a file, and then the file itself."""
    (folder := setup.folder / "end_to_end").mkdir()
    whole = ModelFile(path, store.save_copy(graph, path.parent, folder / "whole.onnx"))
    inner, in_turns = wrapping.network_of(whole.graph())
    steps, outer = metadata.recorded_steps(inner), metadata.recorded_steps(graph)
    if not (steps and outer) or lowering.obstacle(steps):
        raise InputError(f"The steps of {path} are damaged.", "Export it again.")
    if outer.steps != wrapping.outer_steps(steps).steps:
        raise VerificationError(f"The steps of {path} are not those that go with its graph.")
    inner_path = store.save(inner, folder / "network.onnx")
    conclusion, samples = verify_network(inner_path)
    if not conclusion.error:
        conclusion = _checked(
            replace(conclusion, file=whole), inner_path, steps, in_turns, samples, setup
        )
    size, written = store.size_of(path), None if conclusion.error else path
    return replace(conclusion, result=replace(conclusion.result, path=written, size_bytes=size))


def _calls(result: Result) -> network.Network:
    inputs, outputs = (
        [network.Tensor(info.name, info.dtype, info.shape) for info in side]
        for side in (result.inputs, result.outputs)
    )
    ranges = {a.name: network.AxisRange(a.min, a.max, a.multiple) for a in result.axes}
    return network.Network(inputs, outputs, lambda feed: [], ranges)


def _checked(
    conclusion: Conclusion,
    inner: Path,
    steps: pipeline.Pipeline,
    in_turns: bool,
    samples: Sequence[Sample],
    setup: RunSetup,
) -> Conclusion:
    """Check the conclusion's file, and describe it in place of the network."""
    whole, result, checks = conclusion.file, conclusion.result, list[WholeCheck]()
    assert whole
    graph, verification = whole.graph(), result.verification
    cases = cases_for(steps, raw_files(samples, steps), _typical_size(result))
    noise = verification.largest_absolute_error if verification else 0.0
    check = WholeFileCheck(whole, inner, steps, _calls(result), in_turns, noise, cases)
    error: OnnxportError | None = forbidden_operator(graph, setup.options.forbid_op, {})
    passed: list[Case] = []
    if error:
        error.fix, error.suggestions = f"The steps need it. {_WITHOUT}", ()
    elif verification:
        try:
            require_valid(whole.path)
            checks.append(_run(check, setup))
            passed = list(check.cases)
            checks += (_run(check, setup, number) for number in range(len(setup.targets)))
        except VerificationError as found:
            error = found
        else:
            _caveats(checks[0], len(cases) - len(passed))
        verification = replace(verification, caveats=context.caveats())
    tried = zip(
        wrapping.AXES, zip(*(case.images.shape for case in passed), strict=True), strict=False
    )
    sizes = {name: sorted(set(each)) for name, each in tried}
    described = replace(
        result,
        verified=result.verified and not error,
        verification=verification,
        inputs=[replace(info, range=(0, 255)) for info in interface.inputs_of(graph)],
        outputs=interface.read(graph.graph.output),
        axes=[AxisInfo(name, 1, None, 1, sizes.get(name, []), []) for name in wrapping.AXES],
        nodes_after=len(store.nodes(graph)),
        end_to_end=EndToEnd(
            result.inputs, result.axes, interface.optional_inputs_of(graph), in_turns, checks
        ),
    )
    return replace(conclusion, result=described, error=error)


def _run(check: WholeFileCheck, setup: RunSetup, number: int | None = None) -> WholeCheck:
    """Run the check in ONNX Runtime, or on the target of that number."""
    target = None if number is None else setup.targets[number]
    runtime = target or OnnxRuntime.from_options(setup.options)
    try:
        if target and target.info.why_not_run:
            check.require_loading(target)
            return WholeCheck(target.description, 0, None, 0, target.name)
        return check.run(runtime, target.name if target else "")
    except WrongAsAWhole as error:
        fault = f"fails on --target {target.name}" if target else "is not"
        raise VerificationError(
            f"The network is right, and the end-to-end file {fault}.\n"
            f"With {runtime.description}, {error.message.rstrip('.')}.",
            "Drop that target, or --end-to-end." if target else _WITHOUT,
        ) from error


def _caveats(check: WholeCheck, refused: int) -> None:
    if refused:
        context.caveat(
            "The steps bring some images to a size that the network does not take. The file "
            "raises an error on those."
        )
    if check.detections == 0:
        context.caveat(
            "The model found nothing at any threshold, so the file's boxes are unproven."
        )


def _typical_size(result: Result) -> list[int]:
    """Return the height and width that the network was traced at, for steps that do not resize."""
    probes = result.verification.probes if result.verification else []
    traced = probes[0].sizes if probes else {}
    shape = [
        n if isinstance(n, int) else traced.get(n, _USUAL_SIDE) for n in result.inputs[0].shape
    ]
    return shape[-2:] if shape[-3] in (1, 3) else shape[-3:-1]
