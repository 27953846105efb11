"""The model itself cannot be verified."""

import random

import torch
import torch.nn.functional as F

from traps.base import Large, must_refuse


@must_refuse
class ActiveDropout(Large):
    def forward(self, x):
        return F.dropout(self.conv(x), 0.5)


@must_refuse
class CountsCalls(Large):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.conv(x) * self.calls


@must_refuse
class IgnoresInput(Large):
    def forward(self, x):
        return self.conv(x * 0)


@must_refuse
class RandomNowAndThen(Large):
    def forward(self, x):
        return self.conv(x.flip(3) if random.random() < 0.05 else x)


@must_refuse
class RemembersFirstInput(Large):
    offset = None

    def forward(self, x):
        if self.offset is None:
            self.offset = x.mean()
        return self.conv(x - self.offset)


@must_refuse
class CountsInBuffer(Large):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return self.conv(x) * (self.steps < 20)


@must_refuse
class FindsNothing(Large):
    def forward(self, x):
        y = self.conv(x)
        return y, y[y > 1e6]
