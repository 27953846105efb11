"""Converts trained networks to int8 beside NNCF, and judges the files without onnxport's gate.

It needs `pip install nncf openvino`.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from precision_cases import CASES, Case, Feed

import onnxport
from onnxport._support.this_process import output_sent_to

# Both libraries report their use to Intel, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None
THREADS = os.cpu_count()
Run = Callable[[Feed], np.ndarray]


def by_onnxport(case: Case, exact: Path, path: Path, **options) -> str:
    """From the PyTorch model, with the export, its verification and the gate."""
    folders = {"samples": path.with_suffix(".seen"), "held_out": path.with_suffix(".unseen")}
    for folder, feeds in zip(folders.values(), (case.calibration, case.held_out), strict=True):
        folder.mkdir()
        for number, feed in enumerate(feeds):
            np.savez(folder / f"{number:03}", **feed)
    found = case.export(path, measure=case.measure, **folders, **options).approximation
    kept = len(found.trials[-1].float_layers)
    return f"{found.quantization or ''} {kept} of {found.layers}".strip()


def by_nncf(case: Case, exact: Path, path: Path) -> str:
    import nncf

    kind = nncf.ModelType.TRANSFORMER if case.is_transformer else None
    onnx.save(
        nncf.quantize(onnx.load(exact), nncf.Dataset(case.calibration), model_type=kind), path
    )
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
    "for-openvino": partial(by_onnxport, precision="int8", target="openvino"),
    "NNCF": by_nncf,
    "every-layer": every_layer,
    "fp16": partial(by_onnxport, precision="fp16"),
}


def in_onnx_runtime(path: Path) -> Run:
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


def judge(case: Case, files: dict[str, Path], load: Callable[[Path], Run]) -> dict[str, str]:
    """Each file's agreement with the first, and its speed over that one's. They take turns."""
    runs = {name: load(path) for name, path in files.items()}
    outputs, times = {name: [] for name in runs}, {name: [] for name in runs}
    for feed in case.held_out:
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
        speed = statistics.median(np.divide(times["float32"], times[name]))
        cells[name] = f"{agreement} | {speed:.2f}"
    return cells


def compare(name: str, makers: list[str], folder: Path) -> None:
    files, notes = {"float32": folder / "float32.onnx"}, {}
    with output_sent_to():
        case = CASES[name](folder)
        case.export(files["float32"])
    for maker in makers:
        path, started = folder / f"{maker}.onnx", time.perf_counter()
        try:
            with output_sent_to():
                kept = MAKERS[maker](case, files["float32"], path)
        except onnxport.OnnxportError as error:
            print(f"| {name} | {maker} | {error.message} |", flush=True)
            continue
        size = path.stat().st_size / files["float32"].stat().st_size
        files[maker] = path
        notes[maker] = f"{size:.2f} | {kept} | {time.perf_counter() - started:.0f} s"
    judged = [judge(case, files, load) for load in (in_onnx_runtime, in_openvino)]
    for maker, note in notes.items():
        print(
            f"| {name} | {maker} | {judged[0][maker]} | {judged[1][maker]} | {note} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--makers", nargs="+", choices=MAKERS, default=list(MAKERS))
    arguments = parser.parse_args()
    print(
        "| Model | Made by | ONNX Runtime: agreement | speed | OpenVINO: agreement | speed | Size "
        "| Layers in float32 | Made in |"
    )
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.makers, Path(folder))


if __name__ == "__main__":
    main()
