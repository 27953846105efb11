"""Each rewrite gives torch's own result. Nothing is exported."""

import copy

import pytest
import torch
import torch.nn.functional as F

from onnxport import Axis, Input
from onnxport.building.inputs.describe import plan_for
from onnxport.exporting.rewrites.standard import StandardRewrites
from onnxport.exporting.rewrites.table import TABLE, Entry

FIXED = plan_for(Input((Axis("batch"), 4, 6, 10)))
FREE = plan_for(Input((Axis("batch"), 4, Axis("h", 6), Axis("w", 10))))
STATISTICS = torch.linspace(-1, 1, 4), torch.linspace(0.5, 2, 4)
NO_KEY_FOR_ROW_0 = torch.arange(6)[:, None] > torch.arange(6)


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.flip(2), x * 2, **options)


CALLS = {
    "atan2 on the axes": lambda x: torch.atan2(x.round(), x.flip(3).round() + 0.0).abs(),
    "logsigmoid in its tails": lambda x: F.logsigmoid(x * 50),
    "instance norm": lambda x: F.instance_norm(x, *STATISTICS, use_input_stats=False),
    "erfc": lambda x: torch.erfc(x * 3),
    "data": lambda x: x.data + 1,
    "deep copy": copy.deepcopy,
    "cumsum of booleans": lambda x: (x > 0).cumsum(2),
    "first true": lambda x: (x > 1).max(-1).indices,
    "squeeze": lambda x: x[:, :1, :, :1].squeeze((1, -1)),
    "unflatten": lambda x: x.unflatten(-1, (2, -1)),
    "even average pool": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "uneven average pool": lambda x: F.adaptive_avg_pool2d(x, (4, 7)),
    "enlarging average pool": lambda x: F.adaptive_avg_pool2d(x, (None, 13)),
    "uneven max pool": lambda x: F.adaptive_max_pool2d(x - 9, (1, 3)),
    "causal attention": lambda x: attend(x, is_causal=True, scale=0.3),
    "attention to nothing": lambda x: attend(x, attn_mask=NO_KEY_FOR_ROW_0),
    "squeeze with NumPy's keyword": lambda x: torch.squeeze(input=x[:, :1], axis=1),
    "a reflected operator": lambda x: 7 % x,
    "a method in place": lambda x: x.abs().log1p_(),
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        x, x[:, :2], x[:, 2:], enable_gqa=True
    ),
}


@pytest.mark.parametrize("plan", [FIXED, FREE], ids=["fixed sizes", "free sizes"])
@pytest.mark.parametrize("name", CALLS)
def test_a_rewrite_is_used_and_changes_nothing(name, plan):
    x, rewrites = torch.randn(3, 4, 6, 10), StandardRewrites(plan, opset=11, traced=True)
    with rewrites.active():
        actual = CALLS[name](x)
    assert len(rewrites.used) == 1
    torch.testing.assert_close(actual, CALLS[name](x))


@pytest.mark.parametrize(
    "call",
    [attend, lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: x.cumsum(1), lambda x: x.squeeze(1)],
)
def test_a_call_that_the_exporter_gets_right_is_left_alone(call):
    rewrites = StandardRewrites(FREE, opset=17, traced=True)
    with rewrites.active():
        call(torch.randn(3, 4, 6, 10))
    assert rewrites.used == []


def test_a_rewrite_that_raises_costs_only_itself(monkeypatch):
    monkeypatch.setitem(TABLE, "expm1", Entry(lambda target, input: 1 / 0, "expm1", None))
    x, rewrites = torch.rand(3), StandardRewrites(FREE, opset=17, traced=True)
    with rewrites.active():
        actual = x.expm1().log1p()
    torch.testing.assert_close(actual, x)
    assert rewrites.used[0] == "log1p"
    assert "the rewrite failed" in rewrites.used[1]
