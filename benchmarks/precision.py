"""Converts trained networks to int8 beside NNCF, and judges the files without onnxport's gate.

It needs `pip install nncf openvino`.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from precision_cases import CASES, LABELLED_CASES, Case, Feed

import onnxport
from onnxport._support.this_process import output_sent_to

# Both libraries report their use to Intel, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None
THREADS = int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count())
MAX_DROP = 0.01
Run = Callable[[Feed], np.ndarray]


def by_onnxport(case: Case, exact: Path, path: Path, **options) -> str:
    """From the PyTorch model, with the export, its verification and the gate."""
    folders = {"samples": path.with_suffix(".seen"), "held_out": path.with_suffix(".unseen")}
    for folder, feeds in zip(folders.values(), (case.calibration, case.held_out), strict=True):
        folder.mkdir()
        for number, feed in enumerate(feeds):
            np.savez(folder / f"{number:03}", **feed)
    return float_layers(case.export(path, measure=case.measure, **folders, **options))


def by_onnxport_on_labels(case: Case, exact: Path, path: Path) -> str:
    return float_layers(case.export(path, precision="int8", data=case.data, max_drop=MAX_DROP))


def float_layers(result: onnxport.Result) -> str:
    found = result.approximation
    kept = len(found.trials[-1].float_layers)
    return f"{found.quantization or ''} {kept} of {found.layers}".strip()


def by_nncf(case: Case, exact: Path, path: Path) -> str:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if case.is_transformer else None
    onnx.save(
        nncf.quantize(onnx.load(exact), nncf.Dataset(case.calibration), model_type=kind), path
    )
    return ""


def by_nncf_on_labels(case: Case, exact: Path, path: Path) -> str:
    """NNCF's accuracy-aware mode. It chooses on all the images that onnxport divides."""
    import nncf

    def accuracy(model: onnx.ModelProto, feeds: Iterable[Feed]) -> tuple[float, list[float]]:
        run = in_onnx_runtime(model.SerializeToString())
        hits = [float(run(feed).argmax() == case.labels[id(feed)]) for feed in feeds]
        return statistics.mean(hits), hits

    data = nncf.Dataset(case.calibration), nncf.Dataset(case.calibration + case.held_out)
    found = nncf.quantize_with_accuracy_control(
        onnx.load(exact), *data, accuracy, max_drop=MAX_DROP
    )
    onnx.save(found, path)
    return ""


def every_layer(case: Case, exact: Path, path: Path) -> str:
    """ONNX Runtime's quantizer, with nothing left in float32."""
    from onnxruntime import quantization

    if case.is_transformer:
        quantization.quantize_dynamic(exact, path, ["MatMul", "Gather"], per_channel=True)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter(case.calibration), None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            exact, path, reader, per_channel=True, activation_type=unsigned
        )
    return ""


MAKERS = {
    "onnxport": partial(by_onnxport, precision="int8"),
    "onnxport-0.85": partial(by_onnxport, precision="int8", min_agreement=0.85),
    "for-openvino": partial(by_onnxport, precision="int8", target="openvino"),
    "NNCF": by_nncf,
    "every-layer": every_layer,
    "fp16": partial(by_onnxport, precision="fp16"),
}
LABELLED_MAKERS = {"onnxport-max-drop": by_onnxport_on_labels, "NNCF-max-drop": by_nncf_on_labels}


def in_onnx_runtime(path: Path | bytes) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0][0]


def in_openvino(path: Path) -> Run:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda feed: compiled(feed)[0][0]


RUNTIMES = {"onnxruntime": in_onnx_runtime, "openvino": in_openvino}


def judge(case: Case, files: dict[str, Path], load: Callable[[Path], Run]) -> dict[str, str]:
    """Each file's agreement with the first, and its speed over that one's. They take turns."""
    runs = {name: load(path) for name, path in files.items()}
    outputs, times = {name: [] for name in runs}, {name: [] for name in runs}
    for feed in case.judged:
        for name, run in runs.items():
            started = time.perf_counter()
            outputs[name].append(run(feed).ravel())
            times[name].append(time.perf_counter() - started)
    expected, cells = np.array(outputs["float32"]), {}
    for name, rows in outputs.items():
        actual = np.array(rows)
        if case.measure == "top1":
            agreement = f"{np.mean(actual.argmax(1) == expected.argmax(1)):.1%}"
        else:
            lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
            agreement = f"{np.mean((actual * expected).sum(1) / lengths):.4f}"
        if case.labels:
            hits = actual.argmax(1) == [case.labels[id(feed)] for feed in case.judged]
            agreement += f" | {hits.mean():.1%}"
        speed = statistics.median(np.divide(times["float32"], times[name]))
        cells[name] = f"{agreement} | {speed:.2f}"
    return cells


def compare(name: str, case: Case, makers: list[str], runtimes: list[str], folder: Path) -> None:
    files, started = {"float32": folder / "float32.onnx"}, time.perf_counter()
    with output_sent_to():
        case.export(files["float32"])
    notes = {"float32": f"1.00 | | {time.perf_counter() - started:.0f} s"}
    for maker in makers:
        path, started = folder / f"{maker}.onnx", time.perf_counter()
        try:
            with output_sent_to():
                kept = (MAKERS | LABELLED_MAKERS)[maker](case, files["float32"], path)
        except onnxport.OnnxportError as error:
            print(f"| {name} | {maker} | {error.message} |", flush=True)
            continue
        size = path.stat().st_size / files["float32"].stat().st_size
        files[maker] = path
        notes[maker] = f"{size:.2f} | {kept} | {time.perf_counter() - started:.0f} s"
    judged = [judge(case, files, RUNTIMES[runtime]) for runtime in runtimes]
    for maker, note in notes.items():
        cells = " | ".join(each[maker] for each in judged)
        print(f"| {name} | {maker} | {cells} | {note} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES)
    parser.add_argument("--makers", nargs="+", choices=MAKERS | LABELLED_MAKERS)
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--judged", type=int, default=600, help="how many samples judge the files")
    parser.add_argument("--labelled", type=Path, help="ImageNet's images, in 1,000 class folders")
    arguments = parser.parse_args()
    cases, makers, known = CASES, MAKERS, MAKERS
    if images := arguments.labelled:
        cases = {name: partial(case, images) for name, case in LABELLED_CASES.items()}
        makers, known = LABELLED_MAKERS, MAKERS | LABELLED_MAKERS
    names, makers = arguments.models or list(cases), arguments.makers or list(makers)
    if unfit := {*names, *makers} - {*cases, *known}:
        parser.error(f"{', '.join(unfit)}: only {'without' if images else 'with'} --labelled")
    columns = f"agreement{' | accuracy' if images else ''} | speed"
    each = " | ".join(f"{runtime}: {columns}" for runtime in arguments.runtimes)
    print(f"| Model | Made by | {each} | Size | Layers in float32 | Made in |")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            with output_sent_to():
                case = cases[name](Path(folder), arguments.judged)
            compare(name, case, makers, arguments.runtimes, Path(folder))


if __name__ == "__main__":
    main()
