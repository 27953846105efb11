"""Models that keep state between calls. `trials` yields the inputs of consecutive calls."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import nn, randn
from torch.nn import functional

from onnxport import Axis, Input

BATCH = Axis("batch", 2)


class Stateful(nn.Module):
    inputs = Input([1, 8])
    has_branches = False

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 8)

    def trials():
        return (randn(1, 8) for _ in range(40))


class CausalConvolution(Stateful):
    inputs = Input([1, 4, Axis("frames", 10, max=100)])

    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(4, 8, 3), nn.GRU(8, 8, batch_first=True)
        self.hidden = torch.zeros(1, 1, 8)
        self.register_buffer("context", torch.zeros(1, 4, 2))

    def forward(self, x):
        x = torch.cat([self.context, x], 2)
        self.context = x[..., -2:]
        y, self.hidden = self.gru(self.conv(x).transpose(1, 2), self.hidden)
        return y

    def trials():
        return (randn(1, 4, frames) for frames in (10, 1, 37, 100, 2))


class LstmFromNone(Stateful):
    inputs, memory = Input([BATCH, Axis("time", 5), 8]), None

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 6, 2, batch_first=True)

    def forward(self, x):
        y, self.memory = self.lstm(x, self.memory)
        self.last_output = y
        return y

    def trials():
        return (randn(7, time, 8) for time in (3, 1, 40, 2))


class GrowingCache(Stateful):
    inputs = Input([BATCH, Axis("tokens", 3), 8])

    def __init__(self):
        super().__init__()
        self.cache = {}

    def forward(self, x):
        for layer in range(2):
            keys, values = self.net(x), x
            if layer in self.cache:
                pairs = zip(self.cache[layer], (keys, values), strict=True)
                keys, values = (torch.cat(pair, 1) for pair in pairs)
            self.cache[layer] = keys, values
            x = (x @ keys.transpose(1, 2)).softmax(-1) @ values
        return x

    def trials():
        return (randn(3, tokens, 8) for tokens in (9, 1, 1, 1, 30, 1))


class SmoothsFromTheFirstFrame(Stateful):
    inputs, average, has_branches = Input([BATCH, 8]), None, True

    def forward(self, x):
        y = self.net(x)
        self.average = y if self.average is None else 0.9 * self.average + 0.1 * y
        return self.average

    def trials():
        return (randn(5, 8) for _ in range(9))


class DelayLine(Stateful):
    def __init__(self):
        super().__init__()
        self.newer, self.older = torch.ones(1, 8), randn(1, 8)

    def forward(self, x):
        y, self.older, self.newer = self.older + x, self.newer, self.net(x)
        return y


class RingBuffer(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.zeros(5, 8))
        self.position = 0

    def forward(self, x):
        self.ring[self.position] = self.net(x)[0]
        self.position = (self.position + 1) % 5
        return self.ring.mean(0, keepdim=True)


class CountsPositions(Stateful):
    inputs, offset = Input([1, Axis("time", 4), 8]), 0

    def forward(self, x):
        positions = torch.arange(x.shape[1]) + self.offset
        self.offset += x.shape[1]
        return self.net(x) + torch.sin(positions / 50)[:, None]

    def trials():
        return (randn(1, time, 8) for time in (4, 1, 900, 3, 20000, 2))


class KeepsTime(Stateful):
    seconds = 86400.0

    def forward(self, x):
        self.seconds += 0.001
        return self.net(x) * (self.seconds - 86400)


class LastFrames(Stateful):
    has_branches = True

    def __init__(self):
        super().__init__()
        self.frames = deque(maxlen=3)

    def forward(self, x):
        self.frames.append(self.net(x))
        return torch.stack(list(self.frames)).mean(0)


@dataclass
class Track:
    feature: torch.Tensor
    age: int = 0


class LosesItsTrack(Stateful):
    """No noise is loud enough to make it drop its track."""

    track, has_branches = None, True

    def forward(self, x):
        feature = self.net(x)
        if self.track is None:
            self.track = Track(feature)
        self.track.age += 1
        y = (feature - self.track.feature) / self.track.age
        if x.max() > 1e4:
            self.track = None
        return y

    def trials():
        return (randn(1, 8).abs() * gain for gain in (1, 1, 1, 1e6, 1, 1, 1))


class RemembersWhenSure(Stateful):
    """No noise is loud enough to give it a template."""

    template, has_branches = None, True

    def forward(self, x):
        y = self.net(x) if self.template is None else self.net(x) + self.template
        if x.max() > 1e4:
            self.template = x.tanh()
        return y

    def trials():
        return (randn(1, 8).abs() * gain for gain in (1, 1, 1e6, 1, 1))


class KeepsItsDetections(Stateful):
    def __init__(self):
        super().__init__()
        self.found = torch.zeros(0)

    def forward(self, x):
        y = self.net(x) + self.found.sum()
        self.found = x[x > 0.5]
        return y


class StartsOverAtAnotherBatch(Stateful):
    inputs = Input([BATCH, 8])
    batch = None

    def forward(self, x):
        if self.batch != x.shape[0]:
            self.batch, self.hidden = x.shape[0], x.new_zeros(x.shape[0], 8)
        self.hidden = (self.net(self.hidden) + x).tanh()
        return self.hidden

    def trials():
        return (randn(5, 8) for _ in range(5))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.is_ready = nn.Conv1d(2, 2, 3), False

    def forward(self, x):
        if not self.is_ready:
            self.tail, self.is_ready = x.new_zeros(len(x), 2, 2), True
        x = torch.cat([self.tail, x], 2)
        self.tail = x[..., -2:]
        return self.conv(x).relu()


class Blocks(nn.Sequential):
    inputs, has_branches = Input([BATCH, 2, Axis("time", 6)]), False

    def __init__(self):
        super().__init__(Block(), Block())

    def trials():
        return (randn(1, 2, time) for time in (1, 6, 1, 50))


class NormalizesAsItGoes(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(8))
        self.register_buffer("running_var", torch.ones(8))

    def forward(self, x):
        self.running_mean.lerp_(x[0], 0.1)
        self.running_var.mul_(0.9).add_(0.1 * (x[0] - self.running_mean) ** 2)
        return self.net((x - self.running_mean) / self.running_var.sqrt())


class OverlapsAndAdds(Stateful):
    inputs = Input([Axis("samples", 16, min=4)])

    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(3)

    def forward(self, x):
        y = x + functional.pad(self.previous[-3:], (0, x.shape[0] - 3))
        self.previous = x.tanh()
        return y

    def trials():
        return (randn(samples) for samples in (16, 4, 90, 5))


class FillsAStaticCache(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(48, 8))
        self.length = 0

    def forward(self, x):
        self.keys[self.length] = self.net(x)[0]
        self.length += 1
        keys = self.keys[: self.length]
        return (x @ keys.T).softmax(-1) @ keys


class CountsCalls(Stateful):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.net(x) * self.calls


class CountsInBuffer(Stateful):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return self.net(x) * (self.steps < 20)


class RemembersFirstInput(Stateful):
    offset, has_branches = None, True

    def forward(self, x):
        if self.offset is None:
            self.offset = x.mean()
        return self.net(x - self.offset)


class StartsCountingLate(Stateful):
    """Its first call gives what a count of zero would give, and leaves another count."""

    count, has_branches = None, True

    def forward(self, x):
        self.count = torch.zeros(1) if self.count is None else self.count + 1
        return self.net(x) * (self.count < 30)


class ResetsToItsOwnBuffer(Stateful):
    """After a reset, which no noise brings about, each call also moves the point of the next."""

    refusal = r"total(?s:.*)holds twice"

    def __init__(self):
        super().__init__()
        self.start, self.total = torch.zeros(1, 8), torch.zeros(1, 8)

    def forward(self, x):
        y = self.total.add_(self.net(x)).tanh()
        if x.max() > 1e4:
            self.total = self.start
        return y


class KeepsEveryFrame(Stateful):
    refusal = r"history(?s:.*)list that grows"

    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, x):
        self.history.append(x)
        return torch.cat(self.history).mean(0)


def loud_then_quiet():
    return [*(randn(1, 8) for _ in range(3)), *(randn(1, 8) / 100 for _ in range(40)), randn(1, 8)]


class VadHangover(Stateful):
    """Only a quiet call after a loud one counts."""

    is_on, quiet, has_branches, trials = False, 0, True, loud_then_quiet

    def forward(self, x):
        if x.abs().mean() > 0.05:
            self.is_on, self.quiet = True, 0
        elif self.is_on:
            self.quiet += 1
            if self.quiet > 30:
                self.is_on = False
        return self.net(x) * float(self.is_on)


class ResetAfterSilence(Stateful):
    """Its count decides only what the next call finds."""

    quiet, has_branches, trials = 0, True, loud_then_quiet

    def __init__(self):
        super().__init__()
        self.noise = torch.zeros(1, 8)

    def forward(self, x):
        y = x - self.noise
        self.quiet = self.quiet + 1 if x.abs().mean() < 0.05 else 0
        if self.quiet > 30:
            self.noise = 0.5 * self.noise + 0.5 * x
        return y


class CountsDown(Stateful):
    """Both sides write the same place, and only one counts."""

    left, has_branches, trials = 0, True, loud_then_quiet

    def forward(self, x):
        self.left = 8 if x.abs().mean() > 0.05 else self.left - 1
        return self.net(x) if self.left > -20 else x


class LostCounter(Stateful):
    lost, has_branches, trials = 0, True, loud_then_quiet

    def __init__(self):
        super().__init__()
        self.box = torch.zeros(1, 8)

    def forward(self, x):
        if x.abs().max() > 0.05:
            self.box, self.lost = 0.5 * self.box + 0.5 * x, 0
        else:
            self.lost += 1
        if self.lost > 5:
            self.box = torch.zeros(1, 8)
        return self.box + 1


class ReadsItsSumLate(Stateful):
    calls, has_branches = 0, True

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(1, 8)

    def forward(self, x):
        self.calls, self.total = self.calls + 1, self.total + x
        return x - self.total / self.calls if self.calls > 2000 else x

    def trials():
        return (randn(1, 8) + 1 for _ in range(2005))


class ShiftKey(Stateful):
    """One rare path sets the flag, and another reads it."""

    inputs, is_shifted, has_branches = Input([1], "int64", range=(0, 999)), False, True

    def forward(self, key):
        if key == 42:
            self.is_shifted = True
        return -key if key == 7 and self.is_shifted else key + 1

    def trials():
        return (torch.tensor([key]) for key in (7, 42, 7, 8))


class FallsBackOnEmpty(Stateful):
    inputs, age, has_branches = Input([30, 4], range=(0, 1)), 0, True

    def __init__(self):
        super().__init__()
        self.last = torch.zeros(4)

    def forward(self, x):
        if len(found := x[x[:, 0] > 0.1]):
            self.last, self.age = found.mean(0), 0
            return self.last
        self.age += 1
        return self.last * 0.9**self.age

    def trials():
        return [torch.rand(30, 4), *[torch.zeros(30, 4)] * 3]


class NoRepeatToken(Stateful):
    inputs = Input([Axis("tokens", 4, max=20)], "int64", range=(0, 4999))

    def __init__(self):
        super().__init__()
        self.previous = torch.tensor([-1])

    def forward(self, ids):
        before, self.previous = torch.cat([self.previous, ids[:-1]]), ids[-1:]
        return ids.masked_fill(ids == before, 0)

    def trials():
        return [torch.tensor([4, 7]), torch.tensor([7, 9])]


class HoldOnNan(Stateful):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(1, 8)

    def forward(self, x):
        self.last.copy_(torch.where(x.isnan(), self.last, x))
        return self.net(self.last)

    def trials():
        return [randn(1, 8), torch.full((1, 8), torch.nan)]


class MatchByDistance(Stateful):
    inputs = Input([5, 2], range=(0, 640))

    def __init__(self):
        super().__init__()
        self.previous = torch.zeros(5, 2)

    def forward(self, points):
        previous, self.previous = self.previous, points
        is_near = (points - previous).norm(dim=1, keepdim=True) < 5
        return torch.where(is_near, (points + previous) / 2, points)

    def trials():
        return [points := torch.rand(5, 2) * 600, points + 3]


class RunningPeak(Stateful):
    """None acts like zero, unless the whole first input is negative."""

    inputs, peak, has_branches = Input([1, 16]), None, True

    def forward(self, x):
        self.peak = x.max() if self.peak is None else torch.maximum(self.peak, x.max())
        return x - self.peak

    def trials():
        return [-randn(1, 16).abs() - 1, randn(1, 16)]


class ClampsItsWeight(Stateful):
    """No noise makes it write, and the forced branch must not change the user's weights."""

    has_branches = True

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        if (x.sum() - 80).abs() < 0.5:
            self.gain.data.clamp_(max=0.5)
        return x * self.gain

    def trials():
        return [randn(1, 8), torch.full((1, 8), 10.0), randn(1, 8)]


class LearnsInPlace(Stateful):
    refusal = r"parameter net\.bias\. Make it a buffer"

    def forward(self, x):
        self.net.bias.data.add_(x[0], alpha=0.1)
        return self.net(x)


class SharesMemoryRarely(Stateful):
    refusal = r"previous(?s:.*)holds twice"

    def __init__(self):
        super().__init__()
        self.hidden, self.previous = torch.zeros(1, 8), torch.zeros(1, 4)

    def forward(self, x):
        self.hidden.mul_(0.9).add_(x)
        self.previous = self.hidden[:, 4:] if x.max() > 1000 else self.previous * 0.9 + x[:, 4:]
        return self.hidden[:, :4] - self.previous


class RemembersSentenceEnds(Stateful):
    """It writes only in a loop for which no noise has a row."""

    inputs = Input([Axis("tokens", 6, max=30)], "int64", range=(0, 29999))
    caveat = r"No probe ran the loop at \S+ more than twice\."

    def __init__(self):
        super().__init__()
        self.table, self.memory = nn.Embedding(30000, 4), torch.zeros(4)

    def forward(self, ids):
        hidden = self.table(ids)
        y = hidden + self.memory
        for position in (ids == 102).nonzero()[:, 0]:
            self.memory = 0.5 * self.memory + hidden[position - 1]
        return y

    def trials():
        return [torch.tensor([5, 102, 7]), torch.tensor([3, 4])]
