"""Ordinary models whose trace passes on noise and is wrong on real inputs.

`trials` yields such inputs. A model with a `refusal` cannot be exported, and its error says so.
One with a `state` has that input, and its trials are consecutive calls.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn

from onnxport import Axis, Input

BATCH = Axis("batch", 2)
NAN, INF = float("nan"), float("inf")


class EosFromDictConfig(nn.Module):
    """token.item() == self.cfg["eos_id"] is frozen as false, since the number lies in a dict."""

    inputs = {"token": Input([1], "int64"), "state": Input([1, 8])}

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.cfg = (
            nn.Embedding(32000, 8),
            nn.GRUCell(8, 8),
            {"eos_id": 29889},
        )

    def forward(self, token, state):
        if token.item() == self.cfg["eos_id"]:
            state = torch.zeros_like(state)
        return self.cell(self.embed(token), state)

    def trials():
        yield torch.tensor([29889]), randn(1, 8)


class BandFromDict(nn.Module):
    """cfg["black"] < x.mean().item() < cfg["dim"] is frozen as false. Its ends are in a dict."""

    inputs = Input([1, 3, 16, 16], range=(0, 255))

    def __init__(self):
        super().__init__()
        self.conv, self.cfg = nn.Conv2d(3, 2, 3), {"black": 5.0, "dim": 40.0}

    def forward(self, x):
        if self.cfg["black"] < x.mean().item() < self.cfg["dim"]:
            x = x * 3
        return self.conv(x / 255)

    def trials():
        yield rand(1, 3, 16, 16) * 50


class SpecialTokensBySet(nn.Module):
    """set(ids.tolist()) & self.markers is frozen as empty."""

    refusal = r"as a key"
    inputs = Input([Axis("t", 8, max=64)], "int64")

    def __init__(self):
        super().__init__()
        self.embed, self.adapter, self.markers = (
            nn.Embedding(32000, 8),
            nn.Linear(8, 8),
            {31000, 31001},
        )

    def forward(self, ids):
        x = self.embed(ids)
        return self.adapter(x) if set(ids.tolist()) & self.markers else x

    def trials():
        yield torch.tensor([5, 31000, 77])


class ChunksFromDictConfig(nn.Module):
    """range(0, samples, self.cfg["chunk"]) is frozen at one chunk, and the file drops all audio
    past it.
    """

    inputs = Input([1, 1, Axis("samples", 16000, min=160)])

    def __init__(self):
        super().__init__()
        self.conv, self.cfg = nn.Conv1d(1, 4, 160, 160), {"chunk": 480000}

    def forward(self, x):
        step = range(0, x.shape[-1], self.cfg["chunk"])
        return torch.cat([self.conv(x[..., at : at + self.cfg["chunk"]]) for at in step], -1)

    def trials():
        yield randn(1, 1, 640000)


class WindowsInSeconds(nn.Module):
    """range(0, samples, int(self.seconds * self.rate)) is frozen at one window, and later audio is
    dropped.
    """

    inputs = Input([1, 1, Axis("samples", 16000, min=160)])

    def __init__(self):
        super().__init__()
        self.conv, self.seconds, self.rate = nn.Conv1d(1, 4, 160, 160), 30.0, 16000

    def forward(self, x):
        starts = range(0, x.shape[-1], int(self.seconds * self.rate))
        return torch.cat(
            [self.conv(x[..., at : at + int(self.seconds * self.rate)]) for at in starts], -1
        )

    def trials():
        yield randn(1, 1, 640000)


class PresetPerResolution(nn.Module):
    """A dict keyed by size is read with .get(height): a traced size never matches a key, so the
    default is frozen.
    """

    inputs = Input([1, 3, Axis("side", 224, min=64, max=640), Axis("side", 224, min=64, max=640)])

    def __init__(self):
        super().__init__()
        self.conv, self.temperatures = nn.Conv2d(3, 4, 16, 16), {384: 1.5, 512: 2.0}

    def forward(self, x):
        return self.conv(x).mean((2, 3)) / self.temperatures.get(x.shape[-1], 1.0)

    def trials():
        return (randn(1, 3, side, side) for side in (384, 512))


class ImputeColumnInPlace(nn.Module):
    """col = x[:, j]; col[col == -999] = fill: the write through the view is lost, and no probe
    holds -999.
    """

    inputs = Input([BATCH, 6])

    def __init__(self):
        super().__init__()
        self.net, self.fills = nn.Linear(6, 2), {1: 0.3, 4: -0.2}

    def forward(self, x):
        x = x.clone()
        for j, fill in self.fills.items():
            column = x[:, j]
            column[column == -999] = fill
        return self.net(x)

    def trials():
        x = randn(4, 6)
        x[0, 1] = x[2, 4] = -999
        yield x


class CapThroughView(nn.Module):
    """sizes = d[:, 2:]; sizes[sizes > cap] = cap is lost; noise never reaches the cap, and an edge
    does.
    """

    inputs = Input([BATCH, 1, 32, 32], range=(0, 1))

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 8, 8)
        self.conv.weight.data += torch.tensor([-0.2] * 4 + [0.2] * 4)

    def forward(self, x):
        deltas = self.conv(x)
        sizes = deltas[:, 2:]
        sizes[sizes > 4.135] = 4.135
        return torch.cat([deltas[:, :2], deltas[:, 2:].exp()], 1)

    def trials():
        x = torch.zeros(1, 1, 32, 32)
        x[..., 12:] = 1
        yield x


class LeftoverSamples(nn.Module):
    """A streaming framer keeps the samples that fill no frame. The example leaves none, so no state
    is seen.
    """

    state = "state.rest"
    inputs = Input([1, Axis("samples", 1600, min=160, max=16000)])

    def __init__(self):
        super().__init__()
        self.net, self.rest = nn.Linear(160, 4), torch.zeros(1, 0)

    def forward(self, x):
        x = torch.cat([self.rest, x], 1)
        used = x.shape[1] // 160 * 160
        self.rest = x[:, used:]
        return self.net(x[:, :used].reshape(1, -1, 160))

    def trials():
        return (randn(1, 1024) for _ in range(3))


class UpdatesTemplateWhenSure(nn.Module):
    """A tracker replaces its template on a confident frame. The branch only writes state, so it
    counts as harmless.
    """

    state = "state.template"
    inputs = Input([1, 64])

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(64, 64, bias=False)
        self.register_buffer("template", self.net(torch.linspace(-1, 1, 64)[None]).detach())

    def forward(self, x):
        feature = self.net(x)
        score = F.cosine_similarity(feature, self.template)
        if score.item() > 0.7:
            self.template = feature
        return score

    def trials():
        x = torch.linspace(-1, 1, 64)[None]
        for _ in range(5):
            yield (x := x + 0.3 * randn(1, 64))


class PeakLimiter(nn.Module):
    """A limiter remembers the loudest frame, and noise is never loud."""

    state = "state.peak"
    inputs = Input([1, 160])

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(160, 8)
        self.register_buffer("peak", torch.tensor(10.0))

    def forward(self, x):
        self.peak = torch.maximum(self.peak, x.abs().max())
        return self.net(x / self.peak)

    def trials():
        yield randn(1, 160) * 20
        yield randn(1, 160)


class WarmupCounter(nn.Module):
    """An anomaly score uses its running baseline only after 500 calls."""

    state = "state.calls"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.net, self.calls, self.warmup = nn.Linear(8, 8), 0, 500
        self.register_buffer("baseline", torch.zeros(()))

    def forward(self, x):
        error = (self.net(x) - x).pow(2).mean(1)
        self.calls += 1
        self.baseline = 0.99 * self.baseline + 0.01 * error.mean()
        return error / self.baseline if self.calls > self.warmup else error

    def trials():
        return (randn(1, 8) for _ in range(600))


class Background:
    def __init__(self):
        self.frame = None

    def subtract(self, x):
        if self.frame is None:
            self.frame = x.detach().clone()
        return x - self.frame


class FirstFrameInHelper(nn.Module):
    """A helper object keeps the first frame as background, so the file has a probe's noise baked
    in.
    """

    state = "state.background.frame"
    inputs = Input([1, 1, 8, 8])

    def __init__(self):
        super().__init__()
        self.background, self.conv = Background(), nn.Conv2d(1, 2, 3)

    def forward(self, x):
        return self.conv(self.background.subtract(x))

    def trials():
        return (rand(1, 1, 8, 8) for _ in range(3))


class EpsilonGreedy(nn.Module):
    """A policy explores 1% of the time with a generator of its own, which the test for randomness
    does not see.
    """

    refusal = r"random(?s:.*)rng"
    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.q, self.rng, self.epsilon = nn.Linear(8, 4), np.random.default_rng(1), 0.01

    def forward(self, obs):
        if self.rng.random() < self.epsilon:
            return torch.as_tensor(self.rng.integers(4, size=len(obs)))
        return self.q(obs).argmax(1)

    def trials():
        return (randn(1, 8) for _ in range(1000))


def bursts():
    for n in range(360, 40, -20):
        x = torch.zeros(1, 1, 400)
        x[..., 20 : 20 + n] = rand(n) * 2 - 1
        yield x


def trimmed(x):
    loud = (F.max_pool1d(x.abs(), 20)[0, 0] > 0.1).nonzero()[:, 0]
    return x[..., loud[0] * 20 : loud[-1] * 20 + 20]


class TrimThenPool(nn.Module):
    """Silence is cut off, then adaptive pooling: noise is never cut, so the file keeps the
    example's windows.
    """

    inputs, trials = Input([1, 1, 400], range=(-1, 1)), bursts

    def forward(self, x):
        return F.adaptive_avg_pool1d(trimmed(x), 8)


class FirstHitOrDefault(nn.Module):
    """try: hits[0] except IndexError: the file fails when nothing is found, which no probe brings
    about.
    """

    refusal = r"catches"
    inputs = Input([1, 3, 32, 32], range=(0, 1))

    def forward(self, x):
        green = F.avg_pool2d(x[:, 1] - x[:, 0], 4).flatten()
        try:
            return green[green < 0.2][0]
        except IndexError:
            return green.new_zeros(())

    def trials():
        yield rand(1, 3, 32, 32) * 0.2 + torch.tensor([0.0, 0.7, 0.1])[:, None, None]


class TrimByRatio(nn.Module):
    """int(length.item() * 0.7) rounds otherwise in the file at some lengths, with no notice."""

    inputs = {"x": Input([1, 2000]), "length": Input([], "int64", range=(10, 2000))}

    def forward(self, x, length):
        return x[:, : int(length.item() * 0.7)]

    def trials():
        return ((randn(1, 2000), torch.tensor(n)) for n in range(10, 2001))


class FramesAtOtherRate(nn.Module):
    """A length of int(samples * 22050 / 16000) rounds otherwise in the file, past the sizes that
    were analysed.
    """

    inputs = Input([1, Axis("samples", 400)])

    def forward(self, x):
        count = int(x.shape[1] * 22050 / 16000)
        return F.pad(x, (0, count - x.shape[1]))

    def trials():
        return (torch.ones(1, n) for n in range(160000, 160700))


class Log2Buckets(nn.Module):
    """log2(count + 1).long() is one bucket off at a count of 32767."""

    inputs = Input([BATCH, 4], "int64", range=(0, 100000))

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 4)

    def forward(self, counts):
        return self.embed(torch.log2(counts.float() + 1).long()).flatten(1)

    def trials():
        yield torch.arange(40000).view(-1, 4)


class NgramHash(nn.Module):
    """An int64 sum past 2**53 loses digits in the file; with no range declared, the probes' ids are
    too small.
    """

    inputs = Input([BATCH, 16], "int64")

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1009, 4)

    def forward(self, ids):
        grams = ids.unfold(1, 3, 1) * torch.tensor([1, 1000003, 1000003**2])
        return self.embed(grams.sum(2) % 1009).mean(1)

    def trials():
        yield randint(0, 100, (4, 16))
        yield randint(0, 250000, (4, 16))


class SineSourceShortExample(nn.Module):
    """A vocoder's phase is a cumsum over samples, which the file sums in float32: it drifts within
    seconds.
    """

    inputs = Input([1, Axis("samples", 256)], range=(80, 400))

    def forward(self, f0):
        return torch.sin(2 * math.pi * torch.cumsum(f0 / 24000, 1))

    def trials():
        yield torch.full((1, 120000), 220.0)


class NormInBranchBounded(nn.Module):
    """InstanceNorm inside a branch drifts on a large, mostly white page, though the same norm
    outside is repaired.
    """

    inputs = Input(
        [1, 1, Axis("h", 64, min=8, max=2048), Axis("w", 64, min=8, max=2048)], range=(0, 1)
    )

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 2, 3, padding=1), nn.InstanceNorm2d(2, affine=True), nn.ReLU()
        )

    def forward(self, x):
        if x.max() > 0:
            return self.net(x)
        return x.repeat(1, 2, 1, 1)

    def trials():
        for side in (256, 1024, 2048):
            x = torch.full((1, 1, side, side), 0.9)
            x[..., 100:140, 100:140] = rand(40, 40)
            yield x


def with_gaps(x, share=0.2):
    return x.masked_fill(torch.rand_like(x) < share, NAN)


class PoolThenMaskHoles(nn.Module):
    """A depth map has NaN holes; the model pools, then masks what is NaN. The file's MaxPool skips
    NaN.
    """

    inputs = Input([BATCH, 1, 16, 16], range=(0, 10))

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)

    def forward(self, depth):
        depth = F.max_pool2d(depth, 2)
        return self.conv(torch.cat([depth.nan_to_num(), depth.isnan().float()], 1))

    def trials():
        yield with_gaps(rand(2, 1, 16, 16) * 10, 0.05)


class LidarNoReturn(nn.Module):
    """A range of inf is clamped from below, then masked by isinf; the file's Clip turns it into
    3e38.
    """

    inputs = Input([BATCH, 16])

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(16, 2)

    def forward(self, ranges):
        ranges = ranges.clamp(min=0.1)
        return self.net(torch.where(ranges.isinf(), 30.0, ranges))

    def trials():
        yield (rand(4, 16) * 20).masked_fill(rand(4, 16) < 0.2, INF)


class SkipsCheckWhenTracing(nn.Module):
    """A branch on values is skipped under is_tracing(), and the file is passed without a notice."""

    inputs = Input([BATCH, Axis("t", 8)], "int64")

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.pad_id = nn.Embedding(30000, 8), nn.Linear(8, 2), 3

    def forward(self, ids):
        x = self.embed(ids)
        if not torch.jit.is_tracing() and (ids == self.pad_id).any():
            keep = (ids != self.pad_id)[..., None]
            return self.head((x * keep).sum(1) / keep.sum(1))
        return self.head(x.mean(1))

    def trials():
        yield torch.tensor([[11, 250, 9000, 3, 3, 3, 3, 3]])


class RegulatorAsAdvised(nn.Module):
    """The length regulator over 6..7 tokens. A trace drops the 7th."""

    inputs = Input([1, Axis("tokens", 6, min=6, max=7)], "int64")

    def __init__(self):
        super().__init__()
        self.embed, self.duration = nn.Embedding(50, 4), nn.Linear(4, 1)

    def forward(self, ids):
        h = self.embed(ids)[0]
        counts = self.duration(h)[:, 0].exp().round()
        return torch.cat(
            [v.expand(max(int(n.item()), 0), -1) for v, n in zip(h, counts, strict=True)]
        )

    def trials():
        return (randint(0, 50, (1, 7)) for _ in range(20))
