"""Ordinary models with Python loops, branches and lookups. `trials` yields other inputs."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import nn, rand, randint, randn
from torch._higher_order_ops import scan
from torch.nn.utils.rnn import pad_sequence

from onnxport import Axis, Input
from unseen import first_cases

BATCH = Axis("batch", 2)


def corners(p):
    return torch.cat([p[..., :2] - p[..., 2:4].abs() / 2, p[..., :2] + p[..., 2:4].abs() / 2], -1)


class NmsPerImage(nn.Module):
    """NMS in a loop over a free batch, written into a padded result."""

    inputs = Input([BATCH, 40, 6], range=(0, 1))

    def forward(self, pred):
        out = pred.new_zeros(pred.shape[0], 10, 5)
        for i, p in enumerate(pred):
            p = p[p[:, 4] > 0.5]
            keep = torchvision.ops.nms(corners(p), p[:, 4], 0.5)[:10]
            out[i, : keep.shape[0]] = p[keep, :5]
        return out

    def trials():
        return (rand(n, 40, 6) for n in (1, 2, 3, 7))


class SelectiveScan(nn.Module):
    """A Python loop over a free time axis, as in Mamba's reference scan."""

    inputs = Input([BATCH, Axis("time", 8, max=256), 4])

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)

    def forward(self, x):
        decay, h, ys = torch.exp(-F.softplus(self.gate(x))), torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = decay[:, t] * h + x[:, t]
            ys.append(h)
        return torch.stack(ys, 1)

    def trials():
        return (randn(2, n, 4) for n in (1, 9, 200))


class LengthRegulator(first_cases.RegulatorAsAdvised):
    """Each token is expanded by its duration in a loop with .item()."""

    inputs = Input([1, Axis("tokens", 6, max=200)], "int64")

    def trials():
        return (randint(0, 50, (1, n)) for n in (1, 7, 150))


class RaysInChunks(nn.Module):
    """Rays in chunks of 32768 to save memory, on a free axis."""

    inputs = Input([Axis("rays", 64), 3])

    def __init__(self):
        super().__init__()
        self.net, self.chunk = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 3)), 32768

    def forward(self, x):
        return torch.cat(
            [self.net(x[at : at + self.chunk]) for at in range(0, x.shape[0], self.chunk)]
        )

    def trials():
        yield randn(40000, 3)


class ProposalGrid(nn.Module):
    """Sizes gathered by torch.as_tensor and a list over the batch, as in deformable DETRs."""

    inputs = Input([BATCH, 3, Axis("h", 32, min=16, max=128), Axis("w", 32, min=16, max=128)])

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 8, 8)

    def forward(self, x):
        f = self.conv(x)
        shapes = torch.as_tensor([f.shape[2:]], dtype=torch.long)
        grids = []
        for h, w in shapes:
            valid = torch.tensor([[w, h] for _ in range(f.shape[0])])
            ys, xs = torch.meshgrid(
                torch.linspace(0, h - 1, h), torch.linspace(0, w - 1, w), indexing="ij"
            )
            grids.append(
                ((torch.stack([xs, ys], -1)[None] + 0.5) / valid[:, None, None]).flatten(1, 2)
            )
        return f.flatten(2).transpose(1, 2) + torch.cat(grids, 1)

    def trials():
        return (randn(n, 3, h, w) for n, h, w in ((1, 16, 100), (5, 77, 40)))


class Experts(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.gate, self.experts = (
            nn.Linear(8, count),
            nn.ModuleList(nn.Linear(8, 8) for _ in range(count)),
        )

    def trials():
        return (randn(n, 8) for n in (1, 2, 3, 50))


class MoeHitExperts(Experts):
    """Only the experts that were picked are visited, as in Mixtral."""

    inputs = Input([Axis("tokens", 6), 8])

    def forward(self, x):
        weight, pick = self.gate(x).softmax(1).topk(2)
        mask, out = F.one_hot(pick, 4).permute(2, 1, 0), torch.zeros_like(x)
        for e in (mask.sum((1, 2)) > 0).nonzero():
            slot, token = torch.where(mask[e[0]])
            out.index_add_(0, token, self.experts[e[0]](x[token]) * weight[token, slot, None])
        return out


class MoeSkipIdle(Experts):
    """Eight experts, each skipped by `if mask.any()` when idle."""

    inputs = Input([Axis("tokens", 6), 8])

    def __init__(self):
        super().__init__(8)

    def forward(self, x):
        pick, out = self.gate(x).argmax(1), torch.zeros_like(x)
        for e, expert in enumerate(self.experts):
            mask = pick == e
            if mask.any():
                out[mask] = expert(x[mask])
        return out


class GreedyDecode(nn.Module):
    """Greedy decoding of up to 40 steps that stops at the end token."""

    inputs = Input([1, 8])

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(12, 8), nn.GRUCell(8, 8), nn.Linear(8, 12)

    def forward(self, h):
        token, tokens = torch.zeros(1, dtype=torch.long), []
        for _ in range(40):
            h = self.cell(self.embed(token), h)
            token = self.out(h).argmax(1)
            tokens.append(token)
            if (token == 1).all():
                break
        return torch.stack(tokens, 1)

    def trials():
        return (randn(1, 8) * 3 for _ in range(200))


class PythonNms(nn.Module):
    """NMS written as a while loop."""

    inputs = Input([12, 3], range=(0, 1))

    def forward(self, x):
        order, keep = x[:, 2].argsort(descending=True), []
        while order.numel() > 0:
            keep.append(order[0])
            order = order[1:][(x[order[1:], :2] - x[order[0], :2]).norm(dim=1) > 0.3]
        return x[torch.stack(keep)]

    def trials():
        return (rand(12, 3) for _ in range(20))


class LookupByDeviceId(nn.Module):
    """A dict of gains for a few device ids, read with .get(int(id), 1.0)."""

    inputs = {"x": Input([BATCH, 8]), "device": Input([1], "int64", range=(0, 9999))}

    def __init__(self):
        super().__init__()
        self.net, self.gains = nn.Linear(8, 2), {1207: 0.5, 4410: 2.0}

    def forward(self, x, device):
        return self.net(x * self.gains.get(int(device), 1.0))

    def trials():
        yield randn(2, 8), torch.tensor([4410])


class WhileLoop(nn.Module):
    """torch.while_loop as it is."""

    inputs = Input([2, 4])

    def forward(self, x):
        def goes_on(step, x):
            return (step < 9) & (x.abs().sum() < 50)

        return torch.while_loop(
            goes_on, lambda step, x: (step + 1, x * 2), (torch.tensor(0), x.clone())
        )[1]

    def trials():
        return (randn(2, 4) * scale for scale in (0.01, 1, 30))


class OverTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def trials():
        return (randn(b, t, 4) for b, t in ((1, 1), (3, 2), (2, 3), (1, 57)))


TIME = Input([BATCH, Axis("time", 6), 4])


class StackedLstmCells(OverTime):
    """The state starts as None, and is a list of pairs that each turn writes into."""

    inputs = TIME

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList(nn.LSTMCell(4, 4) for _ in range(2))

    def forward(self, x):
        states, outputs = [None, None], []
        for frame in x.unbind(1):
            for layer, cell in enumerate(self.cells):
                states[layer] = cell(frame, states[layer])
                frame = states[layer][0]
            outputs += [frame]
        return torch.stack(outputs).transpose(0, 1), states[-1][1]


class WritesIntoSlices(OverTime):
    inputs = TIME

    def forward(self, x):
        y = torch.empty_like(x)
        y[:, 0] = x[:, 0]
        for t in range(1, x.size(1)):
            y[:, t] = 0.9 * y[:, t - 1] + self.linear(x[:, t])
        return y


class Backwards(OverTime):
    """Discounted returns, with a sum that starts as 0."""

    inputs = TIME

    def forward(self, x):
        total, returns = 0, []
        for t in reversed(range(x.shape[1])):
            total = x[:, t] + 0.5 * total
            returns.append(total)
        return torch.stack(returns[::-1], dim=1)


class NestedLoops(OverTime):
    inputs = TIME

    def forward(self, x):
        rows = []
        for sequence in x:
            h = torch.zeros(4)
            for i, frame in enumerate(sequence):
                h = torch.tanh(self.linear(h) + frame / (i + 1))
            rows.append(h)
        return torch.stack(rows)


class BranchesOnTheIndex(OverTime):
    inputs = TIME

    def step(self, h, frame, t):
        if t % 3 == 2:
            return h * 0.5
        return h + self.linear(frame) if t < 40 else h - frame

    def forward(self, x):
        h = x.new_zeros(x.shape[0], 4)
        for t in range(x.shape[1]):
            if t == 50:
                continue
            h = self.step(h, x[:, t], t)
        return h


class GrowsByCat(OverTime):
    inputs = TIME

    def forward(self, x):
        past = x[:, :0]
        for frame in x.split(1, dim=1):
            past = torch.cat([past, self.linear(frame) + past.sum(1, keepdim=True) * 0.1], 1)
        return past


class WindowsByWhile(OverTime):
    inputs = TIME

    def forward(self, x):
        start, pieces = 0, []
        while start < x.shape[1]:
            pieces.append(self.linear(x[:, start : start + 4]).mean(1))
            start += 2
        return sum(pieces) / len(pieces)


class ReadsTheLastItem(OverTime):
    inputs = TIME

    def forward(self, x):
        hs = [x[:, 0]]
        for t in range(x.shape[1]):
            hs.append(torch.tanh(self.linear(hs[-1]) + x[:, t]))
        return torch.stack(hs[1:], 1)


def mean_of(items):
    return sum(items) / len(items)


class HelperCountsTheList(OverTime):
    inputs = TIME

    def forward(self, x):
        return mean_of([self.linear(frame) for frame in x.transpose(0, 1)])


@dataclass
class Track:
    position: torch.Tensor
    age: int


class CarriesAnObject(OverTime):
    inputs = TIME

    def forward(self, x):
        track, log = Track(x[:, 0], 0), {"peak": x[:, 0]}
        for t in range(x.shape[1]):
            track = Track(track.position.lerp(x[:, t], 0.3), track.age + 1)
            log["peak"] = torch.maximum(log["peak"], track.position)
        return track.position * track.age + log["peak"]


class RepeatsAList(OverTime):
    inputs = TIME

    def forward(self, x):
        return x + torch.stack([self.linear.bias[None]] * x.shape[0])


class ChunksAnAxis(OverTime):
    """`chunk` gives fewer pieces of a short axis."""

    inputs = TIME

    def forward(self, x):
        return torch.cat([piece - piece.mean(1, keepdim=True) for piece in x.chunk(3, 1)], 1)


class TriangularLoops(OverTime):
    inputs = Input([1, Axis("time", 5, max=60), 4])

    def forward(self, x):
        total = x.new_zeros(4)
        for i in range(x.shape[1]):
            for j in range(i + 1, x.shape[1]):
                total += (x[0, i] - x[0, j]).abs()
        return total

    def trials():
        return (randn(1, t, 4) for t in (1, 2, 17))


class PadsEachSentence(nn.Module):
    inputs = Input([BATCH, 9], "int64", range=(0, 5))

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 3)

    def forward(self, ids):
        return pad_sequence([self.embed(row[row != 0]) for row in ids], batch_first=True)

    def trials():
        return (randint(0, 3, (n, 9)) for n in (1, 2, 5))


class SplitsByListedSizes(nn.Module):
    inputs = Input([Axis("points", 20), 3])

    def forward(self, x):
        group = (x[:, 0] > 0).long() + (x[:, 1] > 0).long()
        counts = F.one_hot(group, 3).sum(0).tolist()
        ordered = x[(group * 1000 + torch.arange(len(x))).argsort()]
        return torch.stack([part.sum(0) for part in ordered.split(counts)])

    def trials():
        return (randn(n, 3) for n in (1, 4, 300))


class LoopsOverAList(nn.Module):
    """Collapses the repeats of a CTC decoder in plain Python."""

    inputs = Input([Axis("frames", 12), 4])

    def forward(self, logits):
        tokens, previous = [], 0
        for token in logits.argmax(1).tolist():
            if token != 0 and token != previous:
                tokens.append(token)
            previous = token
        return torch.tensor(tokens, dtype=torch.long)

    def trials():
        yield from (randn(n, 4) for n in (1, 2, 90))
        yield torch.eye(4)[[0, 0, 0]]


class LoopsOverFoundRows(nn.Module):
    inputs = Input([10, 3])

    def forward(self, x):
        canvas = torch.zeros(3)
        for row in x[x[:, 0] > 0.3]:
            canvas = canvas * 0.5 + row
        return canvas

    def trials():
        return (randn(10, 3) + shift for shift in (-9, -1, 0, 9))


class ExitsEarly(nn.Module):
    """Each of six layers may give the answer."""

    inputs = Input([1, 4])

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = layer(x) * 2
            if x.softmax(1).max() > 0.75:
                return x, torch.tensor(depth)
        return -x, torch.tensor(-1)

    def trials():
        return (randn(1, 4) * 2 for _ in range(60))


class IteratesToAFixedPoint(nn.Module):
    inputs = Input([BATCH, 4], range=(0.5, 90))

    def forward(self, x):
        root, steps = x, 0
        while True:
            better = (root + x / root) / 2
            steps += 1
            if (better - root).abs().max().item() < 1e-2 or steps >= 20:
                return better + steps
            root = better

    def trials():
        return (rand(n, 4) * scale + 0.5 for n, scale in ((1, 1), (3, 80)))


class MoeSelectsRows(Experts):
    """An expert is skipped when the rows that it found are none."""

    inputs = Input([Axis("tokens", 6), 8])

    def __init__(self):
        super().__init__(8)

    def forward(self, x):
        weight, pick = self.gate(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for e, expert in enumerate(self.experts):
            token, slot = torch.where(pick == e)
            if token.shape[0] == 0:
                continue
            out[token] += expert(x[token]) * weight[token, slot, None]
        return out


class MoeSortsTokens(Experts):
    """Tokens are sorted by expert, and each takes a slice whose length a list gives."""

    inputs = Input([Axis("tokens", 6), 8])

    def forward(self, x):
        pick = self.gate(x).argmax(1)
        order = (pick * 10000 + torch.arange(x.shape[0])).argsort()
        outputs, start = [], 0
        for expert, count in zip(self.experts, F.one_hot(pick, 4).sum(0).tolist(), strict=True):
            if count == 0:
                continue
            outputs.append(expert(x[order][start : start + count]))
            start += count
        return torch.cat(outputs)[order.argsort()]


class PicksAModuleForEachRow(Experts):
    inputs = Input([Axis("tokens", 6), 8])

    def forward(self, x):
        picks = self.gate(x).argmax(1).tolist()
        return torch.stack([self.experts[pick](row) for pick, row in zip(picks, x, strict=True)])


class LooksUpEachId(nn.Module):
    inputs = Input([Axis("ids", 5)], "int64", range=(0, 29))

    def __init__(self):
        super().__init__()
        self.gains, self.muted = {7: 0.5, 412: 2.0, 28: -3.0}, {13, 666}

    def forward(self, ids):
        gains = [self.gains.get(n, 1.0) for n in ids.tolist() if n not in self.muted]
        return torch.tensor([0.0, *gains]).cumsum(0)

    def trials():
        return (torch.tensor(ids) for ids in ([13], [7, 666, 998, 1], [412] * 9))


class SplitsByLevels(nn.Module):
    """Sizes go into a tensor and come back as a list, as in deformable attention."""

    inputs = Input([BATCH, 2, Axis("h", 8, min=4), Axis("w", 12, min=4)])

    def forward(self, x):
        maps = [x, F.max_pool2d(x, 2)]
        shapes = torch.tensor([level.shape[2:] for level in maps])
        tokens = torch.cat([level.flatten(2) for level in maps], 2).softmax(2)
        parts = tokens.split((shapes[:, 0] * shapes[:, 1]).tolist(), 2)
        grids = [part.unflatten(2, size) for part, size in zip(parts, shapes.tolist(), strict=True)]
        return sum(grid[:, :, 1].sum(2) for grid in grids)

    def trials():
        return (randn(1, 2, h, w) for h, w in ((4, 4), (9, 21)))


class Scan(OverTime):
    inputs = TIME

    def forward(self, x):
        def step(h, frame):
            h = torch.tanh(self.linear(h) + frame)
            return h, h.clone()

        return scan(step, x.new_zeros(x.shape[0], 4), x.transpose(0, 1))[1]


class CondInALoop(OverTime):
    inputs = TIME

    def forward(self, x):
        h = torch.zeros_like(x[:, 0])
        for t in range(x.shape[1]):
            h = torch.cond(x[:, t].sum() > 0, torch.add, torch.sub, (h, x[:, t]))
        return h


class Viterbi(OverTime):
    """The best path is traced backwards through a list, and then reversed."""

    inputs = Input([1, Axis("time", 6, max=60), 4])

    def forward(self, x):
        score, pointers = x[0, 0], []
        for emission in x[0, 1:]:
            score, best = (score[:, None] + self.linear.weight + emission).max(0)
            pointers.append(best)
        tags = [score.argmax().item()]
        for best in reversed(pointers):
            tags.append(best[tags[-1]].item())
        tags.reverse()
        return torch.tensor(tags)

    def trials():
        return (randn(1, t, 4) for t in (1, 2, 40))


class SumsFoundRows(OverTime):
    """The sum starts as 0, and there may be no row."""

    inputs = Input([10, 4])

    def forward(self, x):
        total = 0
        for row in x[x[:, 0] > 0.5]:
            total = total + self.linear(row)
        return x[0] + total

    def trials():
        return (randn(10, 4) + shift for shift in (-9, 0, 9))


class ReplacesEachItem(OverTime):
    inputs = Input([BATCH, Axis("time", 6, max=60), 4])

    def forward(self, x):
        frames = list(x.unbind(1))
        for t in range(len(frames)):
            frames[t] = self.linear(frames[t]) + frames[t - 1]
        return frames.pop() + sum(frame for frame in [x[:, 0], *frames])


class DecodesABatch(GreedyDecode):
    inputs = Input([BATCH, 8])

    def forward(self, h):
        tokens = torch.ones(h.size(0), 1, dtype=torch.long)
        done = torch.zeros(h.size(0), dtype=torch.bool)
        for _ in range(12):
            h = self.cell(self.embed(tokens[:, -1]), h)
            token = self.out(h * 4).argmax(1).masked_fill(done, 0)
            tokens = torch.cat([tokens, token[:, None]], 1)
            done |= token == 2
            if done.all():
                break
        return tokens

    def trials():
        return (randn(n, 8) * 3 for n in (1, 1, 1, 2, 5))


class ComparesTheLengthOfAList(OverTime):
    inputs = Input([1, Axis("time", 6), 4])

    def forward(self, x):
        frames = list(x[0])
        return -frames[-1] if len(frames) == 777 else frames[-1]

    def trials():
        return (randn(1, t, 4) for t in (1, 776, 777))
