"""Times lifted loops beside eager PyTorch and beside the unrolled file, on one thread.

usage: loops.py [--turns N]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch import nn

import onnxport
from onnxport import Axis, Input

WIDTH, ROUNDS = 256, 30


class SelectiveScan(nn.Module):
    """A state-space recurrence with 16 states for each channel."""

    def __init__(self):
        super().__init__()
        self.project, self.rates = nn.Linear(WIDTH, 32), nn.Parameter(torch.rand(WIDTH, 16))

    def forward(self, x):
        write, read = self.project(x).chunk(2, -1)
        decay = torch.exp(-x.sigmoid()[..., None] * self.rates)
        state, outputs = x.new_zeros(x.shape[0], WIDTH, 16), []
        for t in range(x.shape[1]):
            state = decay[:, t] * state + x[:, t, :, None] * write[:, t, None]
            outputs.append((state * read[:, t, None]).sum(-1))
        return torch.stack(outputs, 1)


class CellByCell(nn.Module):
    """An LSTM cell whose state starts as None."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(WIDTH, WIDTH)

    def forward(self, x):
        state, outputs = None, []
        for frame in x.unbind(1):
            state = self.cell(frame, state)
            outputs.append(state[0])
        return torch.stack(outputs, 1)


class IntoSlices(nn.Module):
    """A moving average that is written into its result."""

    def forward(self, x):
        y = x.clone()
        for t in range(1, x.shape[1]):
            y[:, t] = 0.9 * y[:, t - 1] + 0.1 * x[:, t]
        return y


def in_runtime(path: Path, x: torch.Tensor):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), settings)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)


def milliseconds(calls) -> list[float]:
    """Return the median of each call. They take turns, so that all meet the same machine."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for own, call in zip(times, calls, strict=True):
            started = time.perf_counter()
            call()
            own.append(time.perf_counter() - started)
    return [1000 * statistics.median(own) for own in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=256)
    turns = parser.parse_args().turns
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print(
        "| Model | Eager | `Loop` | Unrolled | Nodes, `Loop` | Nodes, unrolled |\n"
        + "|---" * 6
        + "|"
    )
    for kind in (SelectiveScan, CellByCell, IntoSlices):
        model, x = kind().eval(), torch.randn(1, turns, WIDTH)
        with tempfile.TemporaryDirectory() as folder:
            free = Input([1, Axis("time", 8, max=turns), WIDTH])
            lifted = onnxport.export(model, free, Path(folder, "loop.onnx"))
            unrolled = onnxport.export(model, (x,), Path(folder, "flat.onnx"), static=True)
            files = [in_runtime(result.path, x) for result in (lifted, unrolled)]
        times = milliseconds([lambda model=model, x=x: model(x), *files])
        cells = [*(f"{ms:.1f} ms" for ms in times), lifted.nodes_after, unrolled.nodes_after]
        print("|", " | ".join(map(str, [kind.__name__, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
