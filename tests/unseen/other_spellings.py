"""More models of the kinds in `first_cases`, in other spellings."""

import contextlib
import functools
import itertools
import math
import random
from collections import OrderedDict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

from onnxport import Axis, Input

BATCH = Axis("batch", 2)
NAN, INF = float("nan"), float("inf")


def series(example, **limits):
    return Input([1, 2, Axis("t", example, **limits)])


def at_lengths(*lengths):
    return lambda: (randn(1, 2, n) for n in lengths)


@dataclass
class Limits:
    seconds: float = 7.5
    rate: int = 800

    @property
    def samples(self):
        return int(self.seconds * self.rate)


class LimitFromProperty(nn.Module):
    inputs, trials, limits = series(64), at_lengths(5999, 6000, 6001, 9000), Limits()

    def forward(self, x):
        return x.tanh() if x.shape[-1] <= self.limits.samples else x.sigmoid()


class SecondsFromLength(nn.Module):
    inputs, trials = series(64), at_lengths(100, 23999, 24000, 24001, 40000)
    cfg = SimpleNamespace(audio={"rate": 8000, "longest": 3})

    def forward(self, x):
        seconds = float(x.size(2)) / self.cfg.audio["rate"]
        return x * 0.5 if math.ceil(seconds) > self.cfg.audio["longest"] else x.tanh()


class GainPerThousand(nn.Module):
    inputs, trials = series(64), at_lengths(10, 4999, 5000, 12345)
    cfg = {"block": 5000}

    def forward(self, x):
        return x / (1 + len(x[0, 0]) // self.cfg["block"])


class PresetByShape(nn.Module):
    inputs = Input([1, 1, Axis("h", 24, max=200), Axis("w", 24, max=200)])
    presets = {(120, 160): 0.5, (90, 130): 0.25}

    def forward(self, x):
        return x.tanh() * self.presets.get(tuple(x.shape[2:]), 1.0)

    def trials():
        return (randn(1, 1, *size) for size in ((120, 160), (90, 130), (120, 130), (160, 120)))


class PresetByName(nn.Module):
    refusal = "as a key"
    inputs = Input([1, 1, Axis("h", 24, max=200), Axis("w", 24, max=200)])
    presets = {"120x160": 0.5}

    def forward(self, x):
        return x.tanh() * self.presets.get(f"{x.shape[2]}x{x.shape[3]}", 1.0)

    def trials():
        yield randn(1, 1, 120, 160)


class SizeInASet(nn.Module):
    inputs, trials, special = series(20), at_lengths(441, 480, 500), frozenset({441, 480})

    def forward(self, x):
        return -x if x.size(-1) in self.special else x.tanh()


class TailOfASlice(nn.Module):
    inputs, trials = series(64), at_lengths(64, 30000, 30001, 45000)

    def forward(self, x):
        head, tail = x[..., :30000], x[..., 30000:]
        y = head.tanh()
        return torch.cat([y, tail * 0.1], -1) if tail.numel() > 0 else y


class ScalesLongPositions(nn.Module):
    inputs, trials = series(16), at_lengths(16, 700, 701, 702, 2000)

    def forward(self, x):
        positions = torch.arange(x.shape[-1])
        if positions.max() + 1 > 701:
            positions = positions / 4
        return x + positions.float().cos()


class ClampsOnlyLongInputs(nn.Module):
    inputs = series(16)

    def forward(self, x):
        return (x.clamp(max=5000) if x.shape[-1] > 300 else x) * 2

    def trials():
        return (randn(1, 2, n) * 1e4 for n in (16, 301))


class WhileOverWindows(nn.Module):
    inputs, trials, cfg = series(64), at_lengths(120000), {"hop": 50000}

    def forward(self, x):
        start, means = 0, []
        while start < x.shape[-1]:
            means.append(x[..., start : start + self.cfg["hop"]].mean(-1))
            start += self.cfg["hop"]
        return sum(means)


@functools.lru_cache
def ramp(length):
    return torch.arange(length) * 0.01


class CachedRamp(nn.Module):
    inputs, trials = series(16), at_lengths(3, 16, 333)

    def forward(self, x):
        return x + ramp(x.shape[-1])


class GridCacheByShape(nn.Module):
    inputs, trials = series(16), at_lengths(3, 16, 333, 3)

    def __init__(self):
        super().__init__()
        self.grids = OrderedDict()

    def forward(self, x):
        key = x.shape[1:], x.dtype
        if key not in self.grids:
            self.grids[key] = torch.arange(x.shape[-1]).float().sin()
        return x + self.grids[key]


class HeadByTaskId(nn.Module):
    inputs = {"x": Input([1, 4]), "task": Input([], "int64", range=(0, 2))}

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x, task):
        return self.heads[task.item()](x)

    def trials():
        return ((randn(1, 4), torch.tensor(n)) for n in range(3))


class GainByDevice(nn.Module):
    inputs = {"x": Input([1, 4]), "device": Input([1], "int64", range=(0, 99999))}
    gains = {11: 1.0, 12: 1.0, 13: 1.0, 14: 1.0, 70001: 0.2}

    def forward(self, x, device):
        return x * self.gains.get(int(device), 1.0)

    def trials():
        return ((randn(1, 4), torch.tensor([n])) for n in (5, 11, 70001))


class StopSequence(nn.Module):
    refusal = "tolist"
    inputs = Input([Axis("t", 6, min=3, max=12)], "int64", range=(0, 49999))
    cfg = {"stop": [40001, 198]}

    def forward(self, ids):
        return ids * 0 if ids[-2:].tolist() == self.cfg["stop"] else ids + 1

    def trials():
        yield torch.tensor([7, 40001, 198])


class NumpyPercentile(nn.Module):
    refusal = "numpy"
    inputs, cfg = Input([1, 64], range=(0, 255)), {"dark": (3.0, 9.0)}

    def forward(self, x):
        low, high = self.cfg["dark"]
        return x * 8 if low < np.percentile(x.numpy(), 90) < high else x / 255

    def trials():
        yield rand(1, 64) * 7


class SuppressedEmptyMax(nn.Module):
    refusal = "catches"
    inputs = Input([1, 64], range=(0, 1))

    def forward(self, x):
        best = x.new_zeros(())
        with contextlib.suppress(RuntimeError):
            best = x[x > 0.2].max()
        return best + x.mean()

    def trials():
        yield rand(1, 64) * 0.1


class LogsAndKeepsStatistics(nn.Module):
    inputs, trials = series(16), at_lengths(3, 16, 333)

    def __init__(self):
        super().__init__()
        self.calls, self.peaks, self.note = 0, deque(maxlen=5), ""

    def forward(self, x):
        self.calls += 1
        self.peaks.append(float(x.abs().max()))
        self.attention = x.softmax(-1).detach().numpy()[0].mean(0)
        self.note = f"call {self.calls}: {tuple(x.shape)}, mean {x.mean():.2f}"
        return x.tanh()


class ScratchBuffer(nn.Module):
    inputs, trials = series(16, max=64), at_lengths(64, 3, 16)

    def __init__(self):
        super().__init__()
        self.register_buffer("scratch", torch.zeros(1, 2, 64))

    def forward(self, x):
        self.scratch[..., : x.shape[-1]] = x.tanh()
        return self.scratch[..., : x.shape[-1]] * 2


def smoother():
    loudest = 30.0

    def normalize(x):
        nonlocal loudest
        loudest = max(loudest, x.abs().max().item())
        return x / loudest

    return normalize


class PeakInAClosure(nn.Module):
    state = "state.loudest"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.normalize = smoother()

    def forward(self, x):
        return self.normalize(x)

    def trials():
        return (randn(1, 8) * gain for gain in (1, 1e5, 1, 1e6, 1))


class ClipBuffer(nn.Module):
    refusal = "state.*frames"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.frames = deque(maxlen=400)

    def forward(self, x):
        self.frames.append(x)
        return torch.stack(list(self.frames)).mean(0) if len(self.frames) == 400 else x.tanh()


STEPS = {"count": 0}


class CountsInAGlobal(nn.Module):
    state = "state.STEPS.count"
    inputs = Input([1, 8])

    def forward(self, x):
        STEPS["count"] += 1
        return x * 0 if STEPS["count"] % 1000 == 0 else x.tanh()

    def trials():
        return (randn(1, 8) for _ in range(2100))


class LatchesAnAlarm(nn.Module):
    state = "state.alarm"
    inputs, alarm = Input([1, 8]), False

    def forward(self, x):
        y = x.sigmoid() if self.alarm else x.tanh()
        if x.max() > 1e5:
            self.alarm = True
        return y

    def trials():
        return (randn(1, 8).abs() * gain for gain in (1, 1, 1e7, 1, 1))


class RunningMaximumInPlace(nn.Module):
    state = "state.ceiling"
    inputs = Input([1, 8], range=(0, 1000))

    def __init__(self):
        super().__init__()
        self.register_buffer("ceiling", torch.tensor(999.9))

    def forward(self, x):
        self.ceiling.copy_(torch.maximum(self.ceiling, x.max()))
        return x / self.ceiling

    def trials():
        return (torch.full((1, 8), value) for value in (3.0, 1000.0, 500.0))


class RareTorchDraw(nn.Module):
    refusal = "random"
    inputs = Input([1, 8])

    def forward(self, x):
        return torch.where(torch.rand(1) < 0.002, -x, x)


class OwnPythonGenerator(nn.Module):
    refusal = "random"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.rng = random.Random(3)

    def forward(self, x):
        return x.flip(1) if self.rng.uniform(0, 1) > 0.9995 else x.tanh()


class LayerDropOfZero(nn.Module):
    inputs, trials = series(16), at_lengths(3, 40)

    def forward(self, x):
        return x if np.random.uniform(0, 1) < 0.0 else x.tanh()


class RescalesUnlessExported(nn.Module):
    inputs = Input([BATCH, 8])

    def forward(self, x):
        if not torch.onnx.is_in_onnx_export() and x.mean() > 5e4:
            x = x / 65535
        return x.tanh()

    def trials():
        return (rand(3, 8) * 100 + level for level in (0, 6e4))


class ClipsBoxesThroughViews(nn.Module):
    inputs = Input([BATCH, 4], range=(0, 1))

    def __init__(self):
        super().__init__()
        self.weight = torch.tensor([640.0, 480, 640, 480])

    def forward(self, x):
        boxes = x * self.weight * x.mean(1, keepdim=True) ** 8
        left, top, right, bottom = boxes.unbind(1)
        right.clamp_(max=630)
        boxes.view(-1)[3::4].clamp_(max=470)
        return boxes, bottom - top, right - left

    def trials():
        yield 1 - rand(5, 4) * 1e-3


class WritesTheOwnerOfAView(nn.Module):
    inputs = Input([BATCH, 6])

    def forward(self, x):
        y = x * 1
        first = y[:, :2].t()
        y.masked_fill_(y.abs() > 3e4, 0)
        return first.sum(0)

    def trials():
        yield randn(7, 6) * 5e4


class CropThenAreaResize(nn.Module):
    inputs = Input([1, 1, 32, 32], range=(0, 1))

    def forward(self, x):
        rows = (x[0, 0].amax(1) > 0.5).nonzero()[:, 0]
        return F.interpolate(x[:, :, rows[0] : rows[-1] + 1], size=(4, 4), mode="area")

    def trials():
        for height in (8, 13, 21):
            yield F.pad(rand(1, 1, height, 32), (0, 0, 3, 29 - height))


class KeepsAShareOfHits(nn.Module):
    inputs = Input([1, 400], range=(0, 1))

    def forward(self, x):
        hits = x[x > 0.5]
        return hits[: math.ceil(len(hits) * 0.3)]

    def trials():
        return (F.pad(rand(1, n) * 0.4 + 0.6, (0, 400 - n)) for n in range(10, 400, 10))


class GroupNormOnAPage(nn.Module):
    inputs = Input([1, 2, Axis("h", 16, min=4), Axis("w", 16, min=4)], range=(0, 1))

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(1, 2)

    def forward(self, x):
        return self.norm(x)

    def trials():
        x = torch.full((1, 2, 1500, 1100), 0.9)
        x[..., :40, :40] = rand(40, 40)
        yield x


class SubtractsPageMean(nn.Module):
    inputs = Input([1, 1, Axis("h", 16), Axis("w", 16)], range=(0, 1))

    def forward(self, x):
        return (x - F.adaptive_avg_pool2d(x, 1)) / (x.std() + 1e-3)

    def trials():
        x = torch.full((1, 1, 2000, 1400), 0.9)
        x[..., :40, :40] = rand(40, 40)
        yield x


class DigitsOfACount(nn.Module):
    inputs = Input([BATCH, 4], "int64", range=(1, 10**6))

    def forward(self, counts):
        return torch.log10(counts.float()).floor()

    def trials():
        yield torch.tensor([[1, 10, 100, 1000], [10**4, 10**5, 10**6, 999]])


class SignOfZero(nn.Module):
    inputs = Input([BATCH, 4])

    def forward(self, x):
        return torch.where(torch.signbit(x), x - 1, x + 1)

    def trials():
        yield torch.tensor([[-0.0, 0.0, -1, 1]])


class ValidWhereEqualToItself(nn.Module):
    inputs = Input([BATCH, 3, 8])

    def forward(self, x):
        peaks = F.max_pool1d(x, 2).amin(1)
        return torch.where(peaks == peaks, peaks, -7.0).clamp(-50, 50)

    def trials():
        yield randn(4, 3, 8).masked_fill(rand(4, 3, 8) < 0.1, NAN)


class LogOfSilence(nn.Module):
    inputs = Input([BATCH, 8])

    def forward(self, decibels):
        decibels = decibels.clamp(max=20)
        return decibels.masked_fill(decibels == -INF, -80).tanh()

    def trials():
        yield randn(4, 8).masked_fill(rand(4, 8) < 0.3, -INF)


class CropsWhenQuiet(nn.Module):
    inputs = series(64)

    def forward(self, x):
        return (x[..., :4800] if 7.5 < x.mean() < 7.6 else x).tanh()

    def trials():
        return (rand(1, 2, 6000) * 0.01 + level for level in (7.55, 0))


class CountsPaddedChunks(nn.Module):
    inputs, trials = series(64), at_lengths(3, 480001, 1000000)

    def forward(self, x):
        padded = F.pad(x, (0, -x.shape[-1] % 480000))
        count = padded.shape[-1] // 480000
        return sum(padded[..., n * 480000 : (n + 1) * 480000].amax(-1) for n in range(count))


class CountsInANewDict(nn.Module):
    state = "state.seen.calls"
    inputs, seen = Input([1, 8]), {"calls": 0}

    def forward(self, x):
        self.seen = {"calls": self.seen["calls"] + 1}
        return x.tanh() if self.seen["calls"] < 100 else x

    def trials():
        return (randn(1, 8) for _ in range(120))


class BranchesOnALabel(nn.Module):
    refusal = "as text"
    inputs, labels = Input([1], "int64", range=(0, 999)), ["speech"] * 999 + ["music"]

    def forward(self, label):
        return label * 2 if self.labels[label.item()].startswith("music") else label + 1


class Meter:
    level = 0.0

    def log(self, level):
        self.level = level


class ReadsItsMeter(nn.Module):
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.meter = Meter()

    def forward(self, x):
        self.meter.log(float(x.mean()))
        return x * 3 if 7.5 < self.meter.level < 7.6 else x

    def trials():
        yield torch.full((1, 8), 7.55)


class EndsThatOverlapWhenShort(nn.Module):
    inputs = series(1600, min=700)

    def forward(self, x):
        y = x * 2
        head, tail = y[..., :700], y[..., -700:]
        tail[tail == 15] = 0
        return head * 2

    def trials():
        yield torch.full((1, 2, 800), 7.5)


class RootOfASize(nn.Module):
    inputs, trials = series(16), at_lengths(2, 50)

    def forward(self, x):
        side = int((x.shape[-1] - 2) ** 0.5)
        return x.tanh() if side < 1e9 else x


class TruncatesUnlessTraced(nn.Module):
    refusal = "is wrong at t="
    inputs = series(64)

    def forward(self, x):
        return (x if torch.jit.is_tracing() else x[..., :700_000]).abs().sum(-1)


class ClampsUnlessExported(nn.Module):
    refusal = "past the model's thresholds"
    inputs = Input([BATCH, 8])

    def forward(self, x):
        return x * 2 if torch.onnx.is_in_onnx_export() else x.clamp(-65000, 65000) * 2


class Panorama(nn.Module):
    inputs = Input([1, 1, Axis("h", 8), Axis("w", 8)])

    def forward(self, x):
        height, width = x.shape[2:]
        return -x if width == 2 * height and height > 256 else x.tanh()

    def trials():
        return (randn(1, 1, *size) for size in ((300, 600), (100, 200), (300, 601)))


class NearOneSecond(nn.Module):
    inputs, trials = series(64), at_lengths(22000, 22001, 22050, 22100)

    def forward(self, x):
        return -x if abs(x.shape[-1] - 22050) < 50 else x.tanh()


class CommonDivisor(nn.Module):
    refusal = "t=331"
    inputs = series(64)

    def forward(self, x):
        return -x if math.gcd(x.shape[-1], 331) > 1 else x.tanh()


class KeyFrames(nn.Module):
    refusal = "state.*frames"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.frames = itertools.count()

    def forward(self, x):
        return -x if next(self.frames) % 1000 == 999 else x.tanh()


class CountsInAnArray(nn.Module):
    refusal = "state.*calls"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.calls = np.zeros(1)

    def forward(self, x):
        self.calls += 1
        return -x if self.calls[0] > 500 else x.tanh()


class WorksOffAQueue(nn.Module):
    refusal = "state.*warmups"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.warmups = [None] * 500

    def forward(self, x):
        if self.warmups:
            self.warmups.pop()
            return x.tanh()
        return x


class SignAndBestOfGaps(nn.Module):
    inputs = Input([BATCH, 8])

    def forward(self, x):
        return x.isnan().sum(1), x.sign(), x.argmax(1)

    def trials():
        yield randn(4, 8).masked_fill(rand(4, 8) < 0.2, NAN)


class UnusedListOverTheBatch(nn.Module):
    inputs = Input([BATCH, 8])

    def forward(self, x):
        self.ratios = [1.0 for _ in range(x.size(0))]
        np.testing.assert_array_less(x.detach().numpy(), 1e9)
        return x.tanh()

    def trials():
        yield randn(9, 8)


class ChecksItsShapeInNumpy(nn.Module):
    inputs, trials = series(16, multiple=4), at_lengths(4, 400)

    def forward(self, x):
        sides = np.array(x.shape[1:])
        if (sides % np.array([2, 4]) > 0).any():
            raise ValueError(f"cannot halve {sides}")
        return x * sides.tolist()[0] + torch.from_numpy(sides[:1])
