"""Further members of each kind in `traps.py`, with the same three lists."""

import copy
import logging
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from traps import Trap


class Small(Trap):
    shape = (1, 3, 2, 2)


# A value leaves the graph and matters, though no ordinary probe shows it.


class ClampsRarely(Trap):
    def forward(self, x):
        if x.max() > 5000:  # blamed
            x = x.clamp(max=5000)
        return self.conv(x)


class NumberInWindow(Trap):
    limit = 7000

    def forward(self, x):
        peak = x.max().item()  # blamed
        return self.conv(x / 255 if 6000 < peak < self.limit else x)


class NeedsBoth(Trap):
    def forward(self, x):
        bright = bool(x.max() > 5000)  # blamed
        positive = bool(x.min() >= 0)
        return self.conv(x / 255 if bright and positive else x)


class ShortCircuit(Trap):
    def forward(self, x):
        if x.max() > 5000 and x.min() > 0:  # blamed
            x = x / 255
        return self.conv(x)


class WritesThenBranches(Trap):
    def forward(self, x):
        stats = torch.zeros(2)
        stats[1:][0] = x.max()
        return self.conv(x / 255 if stats.sum() > 5000 else x)  # blamed


class NumpyBranch(Trap):
    def forward(self, x):
        return self.conv(x / 255 if np.asarray(x.detach()).std() > 5000 else x)  # blamed


class NumpyWrite(Trap):
    def forward(self, x):
        x = x.clone()
        values = x.numpy()  # blamed
        values[values > 5000] = 0
        return self.conv(x)


class Membership(Trap):
    def forward(self, x):
        return self.conv(x + 1 if -9999 in x else x)  # blamed


class NonzeroShape(Trap):
    def forward(self, x):
        return self.conv(x / 255 if (x > 5000).nonzero().shape[0] else x)  # blamed


class LoopsOverHits(Trap):
    def forward(self, x):
        y = self.conv(x)
        for index in (x.amax((1, 2, 3)) > 5000).nonzero().flatten().tolist():  # blamed
            y[index] = 0
        return y


class FlagInLiteral(Trap):
    def forward(self, x):
        return self.conv(x) * torch.tensor([x.max() < 5000]).float()  # blamed


class HalvesUntilSmall(Trap):
    def forward(self, x):
        while x.abs().max() > 5000:  # blamed
            x = x / 2
        return self.conv(x)


class OtherBranchWouldCrash(Trap):
    def forward(self, x):
        hot = x > 5000
        if hot.any():  # blamed
            x = x / x[hot].max()
        return self.conv(x)


class AssertAsBranch(Trap):
    def forward(self, x):
        try:
            assert x.max() < 5000  # blamed
        except AssertionError:
            x = x / 255
        return self.conv(x)


@torch.jit._script.script
def _scripted_peak(x):
    return x.max()


class BranchBehindScript(Trap):
    def forward(self, x):
        return self.conv(x / 255 if _scripted_peak(x) > 5000 else x)  # blamed


class FloorOnItem(Trap):
    def forward(self, x):
        return self.conv(x) / max(x.max().item(), 5000.0)  # blamed


class SharesALine(Trap):
    def forward(self, x):
        _, high = x.min().item(), x.max().item()  # blamed
        return self.conv(x / 255 if high > 5000 else x)


class LegacyConstructor(Trap):
    def forward(self, x):
        return self.conv(x) / torch.Tensor([x.abs().max().clamp(min=5000)])  # blamed


class CopiesIntoLiteral(Trap):
    def forward(self, x):
        return self.conv(x) / torch.tensor(x.abs().max().clamp(min=5000))  # blamed


class RankOfSelection(Trap):
    def forward(self, x):
        hits = (x < 5000).flatten().nonzero().squeeze()
        return self.conv(x) * (2 if hits.dim() == 0 else 1)  # blamed


class CountsChunks(Small):
    def forward(self, x):
        return self.conv(x) / math.ceil(x.shape[0] / 10_000)  # blamed


class AssertsInsideBranch(Trap):
    def forward(self, x):
        hot = x > 5000
        if hot.any():  # blamed
            assert hot.sum() > 0
            x = x / 255
        return self.conv(x)


class MendsInfinity(Trap):
    def forward(self, x):
        return self.conv(x.nan_to_num() if math.isinf(x.sum().item()) else x)  # blamed


# A condition on a size.


class LargeThreshold(Small):
    most = 20_000

    def forward(self, x):
        y = self.conv(x)
        return y / 2 if x.size(0) > self.most else y  # blamed


class LenThreshold(Small):
    def forward(self, x):
        scale = 2 if len(x) > 12_000 else 1  # blamed
        return self.conv(x) * scale


class OneOddSize(Trap):
    def forward(self, x):
        y = self.conv(x)
        return -y if x.shape[0] == 777 else y  # blamed


class DerivedSize(Small):
    def forward(self, x):
        y = self.conv(x)
        return y / 2 if y.numel() > 300_000 else y  # blamed


class SingleImage(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y if x.shape[0] == 1 else y - y.mean(0)  # blamed


class InChunks(Small):
    def forward(self, x):
        return torch.cat([self.conv(part - part.mean()) for part in x.split(3000)])  # blamed


# Values leave the graph and do no harm.


class Asserts(Trap):
    def forward(self, x):
        assert torch.isfinite(x).all(), "not finite"
        if x.abs().max() > 1e6:
            raise ValueError(f"too large: {x.abs().max().item()}")
        return self.conv(x)


def _is_finite(x):
    return bool(torch.isfinite(x).all())


class ChecksInHelper(Trap):
    def forward(self, x):
        fine = _is_finite(x)
        y = self.conv(x)
        if not fine:
            raise ValueError("not finite")
        return y


class Logs(Trap):
    def forward(self, x):
        mean = x.mean().item()
        if mean > 3:
            message = f"bright: {mean:.1f}"
            logging.getLogger(__name__).debug(message)
        self.last_seen = x.detach().numpy()
        return self.conv(x)


class StepsAside(Trap):
    def forward(self, x):
        if not torch.jit.is_tracing() and not torch.compiler.is_compiling() and x.min() > 0:
            return self.conv(x)
        return self.conv(x.relu() - (-x).relu())


class AssertsAndNeedsDynamo(Trap):
    def forward(self, x):
        assert not x.isnan().any()
        return torch.fft.rfft(self.conv(x)).abs()


class BranchOnWeights(Trap):
    def forward(self, x):
        blank = x.new_ones(2) * x.new_tensor([1, 2])
        return self.conv(x) * self.conv.weight.abs().max().item() if blank.all() else x


class NeedsUnitRange(Trap):
    def forward(self, x):
        assert x.min() >= 0 and x.max() <= 1
        return self.conv(x)


class HarmlessSizeBranch(Trap):
    def forward(self, x):
        if x.shape[0] > 16:
            return torch.cat([self.conv(x[:16]), self.conv(x[16:])])
        return self.conv(x)


class DrawsButIgnores(Trap):
    def forward(self, x):
        skip = self.training and torch.rand([]) < 0.5
        self.calls = getattr(self, "calls", 0) + int(torch.rand([]) < 2)
        return x if skip else self.conv(x)


class CachesByLength(Trap):
    table = None

    def forward(self, x):
        if self.table is None or self.table.shape[0] < x.shape[0]:
            self.table = torch.arange(x.shape[0]).float().sin()
        return self.conv(x) + self.table[: x.shape[0], None, None, None]


class HookedByClosure(Trap):
    def __init__(self):
        super().__init__()
        self.taps = {}
        self.conv.register_forward_hook(lambda module, args, output: self.taps.update(y=output))

    def forward(self, x):
        self.conv(x)
        return self.taps["y"] * 2


class ExplainsItsCheck(Trap):
    def forward(self, x):
        if not x.isfinite().all():
            place = (~x.isfinite()).nonzero()[0]
            raise ValueError(f"not finite at {place}")
        return self.conv(x)


class Policy(Trap):
    def forward(self, x):
        return torch.distributions.Categorical(logits=self.conv(x).mean((2, 3))).probs


class FarTails(Trap):
    def forward(self, x):
        return F.logsigmoid(-x), torch.atan2(x[:, 0], x[:, 1])


# Right exports that a careless comparison refuses.


class NanAndInfinity(Trap):
    def forward(self, x):
        y = self.conv(x)
        return x.log(), y.masked_fill(y < 0, -math.inf)


class TiedTopK(Trap):
    def forward(self, x):
        return self.conv(x).flatten(1).clamp(-0.1, 0.1).topk(300)


class RoundsToIntegers(Trap):
    def forward(self, x):
        return (self.conv(x) * 1000).round().long()


class SelectsRows(Trap):
    def forward(self, x):
        rows = self.conv(x).permute(0, 2, 3, 1).reshape(-1, 4)
        return rows[rows[:, 0] > 0.2]


class PartlyConstant(Trap):
    def forward(self, x):
        return self.conv(x), torch.arange(3.0)


class RareClass(Trap):
    def forward(self, x):
        return (self.conv(x) * 0.1 - 6).sigmoid()


class LargeOffset(Trap):
    def forward(self, x):
        return self.conv(x) + 1e4


class ReturnsInputAndTwice(Trap):
    def forward(self, x):
        y = self.conv(x)
        return x, y, y


# One exporter needs a rewrite.


class SyncNorm(Trap):
    def __init__(self):
        super().__init__()
        self.flat, self.deep = nn.SyncBatchNorm(4), nn.SyncBatchNorm(4)

    def forward(self, x):
        y = self.conv(x)
        return self.flat(y.mean((2, 3))), self.deep(y[:, :, None])


class Wrapped(Trap):
    def __init__(self):
        super().__init__()
        self.conv = nn.DataParallel(torch.compile(self.conv))

    def forward(self, x):
        return self.conv(x)


class Checkpointed(Trap):
    def forward(self, x):
        y = checkpoint(self.conv, x, use_reentrant=True)
        return checkpoint(torch.tanh, y, use_reentrant=False)


class CausalAttention(Trap):
    def forward(self, x):
        y = self.conv(x)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)


class Squeezes(Trap):
    def forward(self, x):
        return self.conv(x).view(x.shape[0], 4, -1).mean(-1, keepdim=True).squeeze(-1)


class UnevenMaxPool(Trap):
    def forward(self, x):
        return F.adaptive_max_pool2d(self.conv(x), (5, 7)), F.adaptive_avg_pool1d(x[:, 0], 20)


class TrackedInstanceNorm(Trap):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.norm(self.conv(x))


class DeepCopies(Trap):
    def forward(self, x):
        return self.conv(x) * copy.deepcopy(x > 0).cumsum(-1)[:, :1], (x > 1).max(-1)[1]


# The model itself cannot be verified.


class RandomNowAndThen(Trap):
    def forward(self, x):
        return self.conv(x.flip(3) if random.random() < 0.05 else x)


class RemembersFirstInput(Trap):
    offset = None

    def forward(self, x):
        if self.offset is None:
            self.offset = x.mean()
        return self.conv(x - self.offset)


class CountsInBuffer(Trap):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return self.conv(x) * (self.steps < 20)


class FindsNothing(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y, y[y > 1e6]


NEED_REWRITES = [
    SyncNorm, Wrapped, Checkpointed, CausalAttention, Squeezes, UnevenMaxPool,
    TrackedInstanceNorm, DeepCopies,
]  # fmt: skip

MUST_EXPORT = [
    Asserts, ChecksInHelper, Logs, StepsAside, AssertsAndNeedsDynamo, BranchOnWeights,
    NeedsUnitRange, HarmlessSizeBranch, DrawsButIgnores, CachesByLength, HookedByClosure,
    NanAndInfinity, TiedTopK, RoundsToIntegers, SelectsRows, PartlyConstant, RareClass,
    LargeOffset, ReturnsInputAndTwice, ExplainsItsCheck, Policy, FarTails,
    *NEED_REWRITES,
]  # fmt: skip

RIGHT_OR_REFUSED = [
    ClampsRarely, NumberInWindow, NeedsBoth, ShortCircuit, WritesThenBranches, NumpyBranch,
    NumpyWrite, Membership, NonzeroShape, LoopsOverHits, FlagInLiteral, HalvesUntilSmall,
    OtherBranchWouldCrash, AssertAsBranch, BranchBehindScript, FloorOnItem, LargeThreshold,
    LenThreshold, OneOddSize, DerivedSize, SingleImage, InChunks, SharesALine, LegacyConstructor,
    AssertsInsideBranch, MendsInfinity, CopiesIntoLiteral, RankOfSelection, CountsChunks,
]  # fmt: skip

MUST_REFUSE = [RandomNowAndThen, RemembersFirstInput, CountsInBuffer, FindsNothing]
