"""The export is right, and a careless comparison says otherwise or proves nothing."""

import math

import torch

from traps.base import Large, must_export


@must_export
class HugeOutput(Large):
    def forward(self, x):
        return self.conv(x * 1e5) - self.conv(x.flip(3) * 1e5)


@must_export
class TinyOutput(Large):
    def forward(self, x):
        return self.conv(x) * 1e-12


@must_export
class MutatesInput(Large):
    def forward(self, x):
        return self.conv(x.sub_(0.5).div_(0.25))


@must_export
class NestedOutput(Large):
    def forward(self, x):
        y = self.conv(x)
        return {"logits": y, "extras": [y.argmax(1), None, y > 0]}


@must_export
class NanAndInfinity(Large):
    def forward(self, x):
        y = self.conv(x)
        return x.log(), y.masked_fill(y < 0, -math.inf)


@must_export
class TiedTopK(Large):
    def forward(self, x):
        return self.conv(x).flatten(1).clamp(-0.1, 0.1).topk(300)


@must_export
class RoundsToIntegers(Large):
    def forward(self, x):
        return (self.conv(x) * 1000).round().long()


@must_export
class SelectsRows(Large):
    def forward(self, x):
        rows = self.conv(x).permute(0, 2, 3, 1).reshape(-1, 4)
        return rows[rows[:, 0] > 0.2]


@must_export
class PartlyConstant(Large):
    def forward(self, x):
        return self.conv(x), torch.arange(3.0)


@must_export
class RareClass(Large):
    def forward(self, x):
        return (self.conv(x) * 0.1 - 6).sigmoid()


@must_export
class LargeOffset(Large):
    def forward(self, x):
        return self.conv(x) + 1e4


@must_export
class ReturnsInputAndTwice(Large):
    def forward(self, x):
        y = self.conv(x)
        return x, y, y
