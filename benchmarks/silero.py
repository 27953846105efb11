"""silero-vad's whole TorchScript model, exported as it is, beside its makers' own ONNX file.

scripts/setup --no-deps silero-vad
python benchmarks/silero.py SOUND.wav
"""

import argparse
import statistics
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import onnxport
import onnxport_runner
from onnxport._torch.archives import load_torchscript
from onnxport_runner.data import Data
from onnxport_runner.steps.audio import DecodeAudio

RATE, CHUNK, CONTEXT = 16000, 512, 64
DATA = Path(find_spec("silero_vad").origin).with_name("data")


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options)


def contestants(path: Path, script: torch.nn.Module) -> dict:
    """Each takes the chunks of a sound, and yields the probability of speech in each."""
    ours, theirs = session_of(path), session_of(DATA / "silero_vad.onnx")
    predictor = onnxport_runner.load(path, threads=1)

    def with_our_file(chunks):
        state = predictor.initial_state()
        for chunk in chunks:
            speech, *arrays = ours.run(None, {"x": chunk, **state})
            state = dict(zip(state, arrays, strict=True))
            yield speech

    def with_their_file(chunks):
        state, x = np.zeros((2, 1, 128), np.float32), np.zeros((1, CONTEXT), np.float32)
        rate = np.array(RATE)
        for chunk in chunks:
            x = np.concatenate([x[:, -CONTEXT:], chunk], 1)
            speech, state = theirs.run(None, {"input": x, "state": state, "sr": rate})
            yield speech

    def with_torchscript(chunks):
        script.reset_states()
        return (script(torch.from_numpy(chunk), RATE).numpy() for chunk in chunks)

    return {
        "TorchScript": with_torchscript,
        "silero_vad.onnx": with_their_file,
        "onnxport's file": with_our_file,
        "through stream()": lambda c: (o["output"] for o in predictor.stream().sound(c.ravel())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sound", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    DecodeAudio(rate=RATE).apply(data := Data(arguments.sound))
    chunks = data.values[0, : data.values.size // CHUNK * CHUNK].reshape(-1, 1, CHUNK)
    with (DATA / "silero_vad.jit").open("rb") as stream:
        script = load_torchscript(stream, "silero_vad.jit")
    with tempfile.TemporaryDirectory() as folder:
        x = onnxport.Input([onnxport.Axis("batch"), CHUNK], range=(-1, 1))
        result = onnxport.export(script, {"x": x, "sr": RATE}, Path(folder, "vad.onnx"))
        print(f"exported in {result.seconds:.0f} s, {result.size_bytes / 1e6:.1f} MB")
        runs = contestants(result.path, script)
    times, found = {name: [] for name in runs}, {}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            started = time.process_time()
            found[name] = np.concatenate(list(run(chunks)))
            times[name].append((time.process_time() - started) / len(chunks))
    print(f"{len(chunks)} chunks, {(found['TorchScript'] > 0.5).mean():.0%} of them speech")
    for name in runs:
        error = np.abs(found[name] - found["TorchScript"]).max()
        print(
            f"{name:18}{statistics.median(times[name]) * 1e6:6.0f} us a chunk, off by {error:.1e}"
        )


if __name__ == "__main__":
    main()
