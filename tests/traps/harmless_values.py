"""Values and sizes leave the graph, and do no harm."""

import logging

import torch
import torch.nn.functional as F

from helpers import needs_dynamo
from traps.base import Trap, must_export


@must_export
class Asserts(Trap):
    def forward(self, x):
        assert torch.isfinite(x).all(), "not finite"
        if x.abs().max() > 1e6:
            raise ValueError(f"too large: {x.abs().max().item()}")
        return self.conv(x)


def _is_finite(x):
    return bool(torch.isfinite(x).all())


@must_export
class ChecksInHelper(Trap):
    def forward(self, x):
        fine = _is_finite(x)
        y = self.conv(x)
        if not fine:
            raise ValueError("not finite")
        return y


@must_export
class Logs(Trap):
    def forward(self, x):
        mean = x.mean().item()
        if mean > 3:
            message = f"bright: {mean:.1f}"
            logging.getLogger(__name__).debug(message)
        self.last_seen = x.detach().numpy()
        return self.conv(x)


@must_export
class StepsAside(Trap):
    def forward(self, x):
        if not torch.jit.is_tracing() and not torch.compiler.is_compiling() and x.min() > 0:
            return self.conv(x)
        return self.conv(x.relu() - (-x).relu())


@must_export
class AssertsAndNeedsDynamo(Trap):
    def forward(self, x):
        assert not x.isnan().any()
        return needs_dynamo(self.conv(x))


@must_export
class BranchOnWeights(Trap):
    def forward(self, x):
        blank = x.new_ones(2) * x.new_tensor([1, 2])
        return self.conv(x) * self.conv.weight.abs().max().item() if blank.all() else x


@must_export
class NeedsUnitRange(Trap):
    def forward(self, x):
        assert x.min() >= 0 and x.max() <= 1
        return self.conv(x)


@must_export
class HarmlessSizeBranch(Trap):
    def forward(self, x):
        if x.shape[0] > 16:
            return torch.cat([self.conv(x[:16]), self.conv(x[16:])])
        return self.conv(x)


@must_export
class DrawsButIgnores(Trap):
    def forward(self, x):
        skip = self.training and torch.rand([]) < 0.5
        self.calls = getattr(self, "calls", 0) + int(torch.rand([]) < 2)
        return x if skip else self.conv(x)


@must_export
class CachesByLength(Trap):
    table = None

    def forward(self, x):
        if self.table is None or self.table.shape[0] < x.shape[0]:
            self.table = torch.arange(x.shape[0]).float().sin()
        return self.conv(x) + self.table[: x.shape[0], None, None, None]


@must_export
class HookedByClosure(Trap):
    def __init__(self):
        super().__init__()
        self.taps = {}
        self.conv.register_forward_hook(lambda module, args, output: self.taps.update(y=output))

    def forward(self, x):
        self.conv(x)
        return self.taps["y"] * 2


@must_export
class ExplainsItsCheck(Trap):
    def forward(self, x):
        if not x.isfinite().all():
            place = (~x.isfinite()).nonzero()[0]
            raise ValueError(f"not finite at {place}")
        return self.conv(x)


@must_export
class Policy(Trap):
    def forward(self, x):
        return torch.distributions.Categorical(logits=self.conv(x).mean((2, 3))).probs


@must_export
class FarTails(Trap):
    def forward(self, x):
        return F.logsigmoid(-x), torch.atan2(x[:, 0], x[:, 1])
