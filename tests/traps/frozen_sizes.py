"""A size leaves the graph as a Python number, or decides a branch."""

import numpy as np
import torch

from traps.base import Small, Trap, must_export, right_or_refused


@must_export
class LenView(Trap):
    def forward(self, x):
        return self.conv(x).view(len(x), -1)


@must_export
class IntShape(Trap):
    def forward(self, x):
        return self.conv(x).reshape(int(x.shape[0]), 4, -1).mean(2)


@right_or_refused
class LoopOverBatch(Trap):
    def forward(self, x):
        return torch.stack([self.conv(image[None])[0] for image in x])


@right_or_refused
class BatchThreshold(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y / 2 if x.shape[0] > 16 else y


@right_or_refused
class ThresholdInNumpy(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y / 2 if np.array(x.shape)[0] > 16 else y


class InSixteens(Trap):
    def forward(self, x):
        parts = (x[start : start + 16] for start in sorted(range(0, len(x), 16)))
        return torch.cat([self.conv(part - part.mean()) for part in parts])


@right_or_refused
class LargeThreshold(Small):
    most = 20_000

    def forward(self, x):
        y = self.conv(x)
        return y / 2 if x.size(0) > self.most else y  # blamed


@right_or_refused
class LenThreshold(Small):
    def forward(self, x):
        scale = 2 if len(x) > 12_000 else 1  # blamed
        return self.conv(x) * scale


@right_or_refused
class OneOddSize(Trap):
    def forward(self, x):
        y = self.conv(x)
        return -y if x.shape[0] == 777 else y  # blamed


@right_or_refused
class DerivedSize(Small):
    def forward(self, x):
        y = self.conv(x)
        return y / 2 if y.numel() > 300_000 else y  # blamed


@right_or_refused
class SingleImage(Trap):
    def forward(self, x):
        y = self.conv(x)
        return y if x.shape[0] == 1 else y - y.mean(0)  # blamed


@right_or_refused
class InChunks(Small):
    def forward(self, x):
        return torch.cat([self.conv(part - part.mean()) for part in x.split(3000)])  # blamed
