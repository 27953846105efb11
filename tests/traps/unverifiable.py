"""The model itself cannot be verified."""

import random

import torch.nn.functional as F

from traps.base import Large, must_refuse


@must_refuse
class ActiveDropout(Large):
    def forward(self, x):
        return F.dropout(self.conv(x), 0.5)


@must_refuse
class IgnoresInput(Large):
    def forward(self, x):
        return self.conv(x * 0)


@must_refuse
class RandomNowAndThen(Large):
    def forward(self, x):
        return self.conv(x.flip(3) if random.random() < 0.05 else x)


@must_refuse
class FindsNothing(Large):
    def forward(self, x):
        y = self.conv(x)
        return y, y[y > 1e6]
