"""One exporter refuses an operator, or needs a rewrite for it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from traps.base import Large, must_export


@must_export
class UnevenAdaptivePool(Large):
    def forward(self, x):
        return F.adaptive_avg_pool2d(self.conv(x), 3)


@must_export
class Spectrum(Large):
    def forward(self, x):
        return torch.fft.rfft2(self.conv(x)).abs()


@must_export
class Unpool(Large):
    def forward(self, x):
        pooled, indices = F.max_pool2d(self.conv(x), 2, return_indices=True)
        return F.max_unpool2d(pooled, indices, 2)


@must_export
class Encoder(nn.Module):
    shape = (1, 5, 16)

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.layer(x)


@must_export
class SyncNorm(Large):
    def __init__(self):
        super().__init__()
        self.flat, self.deep = nn.SyncBatchNorm(4), nn.SyncBatchNorm(4)

    def forward(self, x):
        y = self.conv(x)
        return self.flat(y.mean((2, 3))), self.deep(y[:, :, None])


@must_export
class Wrapped(Large):
    def __init__(self):
        super().__init__()
        self.conv = nn.DataParallel(torch.compile(self.conv))

    def forward(self, x):
        return self.conv(x)


@must_export
class Checkpointed(Large):
    def forward(self, x):
        y = checkpoint(self.conv, x, use_reentrant=True)
        return checkpoint(torch.tanh, y, use_reentrant=False)


@must_export
class CausalAttention(Large):
    def forward(self, x):
        y = self.conv(x)
        return F.scaled_dot_product_attention(y, y, y, is_causal=True)


@must_export
class Squeezes(Large):
    def forward(self, x):
        return self.conv(x).view(x.shape[0], 4, -1).mean(-1, keepdim=True).squeeze(-1)


@must_export
class UnevenMaxPool(Large):
    def forward(self, x):
        return F.adaptive_max_pool2d(self.conv(x), (5, 7)), F.adaptive_avg_pool1d(x[:, 0], 20)


@must_export
class TrackedInstanceNorm(Large):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm2d(4, affine=True, track_running_stats=True)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.norm(self.conv(x))


@must_export
class DeepCopies(Large):
    def forward(self, x):
        return self.conv(x) * copy.deepcopy(x > 0).cumsum(-1)[:, :1], (x > 1).max(-1)[1]
