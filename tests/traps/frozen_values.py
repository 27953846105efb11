"""A value of the input leaves the graph and matters, often where no probe shows it."""

import math

import numpy as np
import torch

from traps.base import Small, Trap, must_export, right_or_refused


@must_export
class ItemScale(Trap):
    def forward(self, x):
        return self.conv(x) / x.abs().max().item()


@must_export
class NumpyRoundTrip(Trap):
    def forward(self, x):
        return self.conv(torch.from_numpy(np.tanh(x.detach().numpy())))


@right_or_refused
class DataAttribute(Trap):
    def forward(self, x):
        return self.conv(x) + x.data.mean(1, keepdim=True)


@right_or_refused
class ValueBranch(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y.relu() if x[0, 0, 0, 0] > x[0, 0, 0, 1] else -y


@right_or_refused
class RareValueBranch(Trap):
    """Random probes never take the branch that every real image takes."""

    def forward(self, x):
        if x.max() > 100:
            x = x / 255
        return self.conv(x)


@right_or_refused
class EqualBranch(Trap):
    def forward(self, x):
        return self.conv(x if torch.equal(x, x.clamp(-50, 50)) else x / 255)


@right_or_refused
class CountsSelected(Trap):
    def forward(self, x):
        return self.conv(x / 255 if len(x[x > 100]) else x)


@must_export
class TinyFrozenValue(Trap):
    def forward(self, x):
        return self.conv(x) * float(x[0, 0, 0, 0]) * 1e-12


@right_or_refused
class ClampsRarely(Trap):
    def forward(self, x):
        if x.max() > 5000:  # blamed
            x = x.clamp(max=5000)
        return self.conv(x)


@right_or_refused
class NumberInWindow(Trap):
    limit = 7000

    def forward(self, x):
        peak = x.max().item()  # blamed
        return self.conv(x / 255 if 6000 < peak < self.limit else x)


@right_or_refused
class NeedsBoth(Trap):
    def forward(self, x):
        bright = bool(x.max() > 5000)  # blamed
        positive = bool(x.min() >= 0)
        return self.conv(x / 255 if bright and positive else x)


@right_or_refused
class ShortCircuit(Trap):
    def forward(self, x):
        if x.max() > 5000 and x.min() > 0:  # blamed
            x = x / 255
        return self.conv(x)


@right_or_refused
class WritesThenBranches(Trap):
    def forward(self, x):
        stats = torch.zeros(2)
        stats[1:][0] = x.max()
        return self.conv(x / 255 if stats.sum() > 5000 else x)  # blamed


@right_or_refused
class NumpyBranch(Trap):
    def forward(self, x):
        return self.conv(x / 255 if np.asarray(x.detach()).std() > 5000 else x)  # blamed


@right_or_refused
class NumpyWrite(Trap):
    def forward(self, x):
        x = x.clone()
        values = x.numpy()  # blamed
        values[values > 5000] = 0
        return self.conv(x)


@right_or_refused
class Membership(Trap):
    def forward(self, x):
        return self.conv(x + 1 if -9999 in x else x)  # blamed


@right_or_refused
class NonzeroShape(Trap):
    def forward(self, x):
        return self.conv(x / 255 if (x > 5000).nonzero().shape[0] else x)  # blamed


@right_or_refused
class LoopsOverHits(Trap):
    def forward(self, x):
        y = self.conv(x)
        for index in (x.amax((1, 2, 3)) > 5000).nonzero().flatten().tolist():  # blamed
            y[index] = 0
        return y


@right_or_refused
class FlagInLiteral(Trap):
    def forward(self, x):
        return self.conv(x) * torch.tensor([x.max() < 5000]).float()  # blamed


@right_or_refused
class HalvesUntilSmall(Trap):
    def forward(self, x):
        while x.abs().max() > 5000:  # blamed
            x = x / 2
        return self.conv(x)


@right_or_refused
class OtherBranchWouldCrash(Trap):
    def forward(self, x):
        hot = x > 5000
        if hot.any():  # blamed
            x = x / x[hot].max()
        return self.conv(x)


@right_or_refused
class AssertAsBranch(Trap):
    def forward(self, x):
        try:
            assert x.max() < 5000  # blamed
        except AssertionError:
            x = x / 255
        return self.conv(x)


@right_or_refused
class NumberInsideTry(Trap):
    def forward(self, x):
        try:
            divisor = max(1.0, x.abs().max().item() / 1e4)  # blamed
        except RuntimeError:
            divisor = 1.0
        return self.conv(x / divisor)


@right_or_refused
class ValueBranchBehindASize(Trap):
    def forward(self, x):
        if x.shape[0] > 16 and x.max() > 1e4:  # blamed
            x = x / 255
        return self.conv(x)


def _peak(x):
    return x.max()


_scripted_peak = torch.jit._script.script(_peak)


@right_or_refused
class BranchBehindScript(Trap):
    def forward(self, x):
        return self.conv(x / 255 if _scripted_peak(x) > 5000 else x)  # blamed


@right_or_refused
class FloorOnItem(Trap):
    def forward(self, x):
        return self.conv(x) / max(x.max().item(), 5000.0)  # blamed


@right_or_refused
class SharesALine(Trap):
    def forward(self, x):
        _, high = x.min().item(), x.max().item()  # blamed
        return self.conv(x / 255 if high > 5000 else x)


@right_or_refused
class LegacyConstructor(Trap):
    def forward(self, x):
        return self.conv(x) / torch.Tensor([x.abs().max().clamp(min=5000)])  # blamed


@right_or_refused
class CopiesIntoLiteral(Trap):
    def forward(self, x):
        return self.conv(x) / torch.tensor(x.abs().max().clamp(min=5000))  # blamed


@right_or_refused
class RankOfSelection(Trap):
    def forward(self, x):
        hits = (x < 5000).flatten().nonzero().squeeze()
        return self.conv(x) * (2 if hits.dim() == 0 else 1)  # blamed


@right_or_refused
class CountsChunks(Small):
    def forward(self, x):
        return self.conv(x) / math.ceil(x.shape[0] / 10_000)  # blamed


@right_or_refused
class AssertsInsideBranch(Trap):
    def forward(self, x):
        hot = x > 5000
        if hot.any():  # blamed
            assert hot.sum() > 0
            x = x / 255
        return self.conv(x)


@right_or_refused
class MendsInfinity(Trap):
    def forward(self, x):
        return self.conv(x.nan_to_num() if math.isinf(x.sum().item()) else x)  # blamed


@right_or_refused
class CloseToANumber(Trap):
    def forward(self, x):
        is_known = math.isclose(x.max().item(), 6500.0, rel_tol=0.01)  # blamed
        return self.conv(x / 255 if is_known else x)


@right_or_refused
class ListMeetsTwoConditions(Trap):
    def forward(self, x):
        low, high = torch.stack([x.min(), x.max()]).tolist()  # blamed
        return self.conv(x / 255 if low < 4000 and high > 5000 else x)


@must_export
class OneHotOnARarePath(Small):
    def forward(self, x):
        y = self.conv(x)
        if x.max() > 100:
            return torch.nn.functional.one_hot(y.argmax(1), 4).permute(0, 3, 1, 2).float()
        return y
