"""Seeded random programs that are dense in views, writes through them, and ops that decompose."""

import random

import torch
from torch import nn
from torch.nn import functional as F

# Every tensor has the sizes (n, 4, 4), so that any statement fits any variable. Only n may be dynamic.
VALUES = [
    "{a} + {b}",
    "{a} * 2",
    "{a} * 2.0",
    "{a} * {a}.shape[0]",
    "F.linear({a}, self.weight, self.bias)",
    "{a} @ {b}",
    "{a} @ self.weight.t()",
    "F.layer_norm({a}, [4], self.bias)",
    "F.silu({a})",
    "{a}.softmax(1)",
    "torch.where({a} > 0, {b}, 0.5)",
    "torch.cat([{a}, {b}])[1 : {a}.shape[0] + 1]",
    "torch.stack({a}.unbind(1)[::-1], 2)",
    "{a}.max(1, keepdim=True).values + {b}",
    "F.scaled_dot_product_attention({a}, {a}, {b})",
    "F.pad({a}, (1, 0))[..., :4]",
    "F.conv1d({a}, self.weight[:, :, None])",
    "{a}.double().float()",
    "{a} + torch.rand({a}.shape)",
    "{a} + torch.tensor([1.0, 2.0, 3.0, 4.0])",
    "{a} + self.state",
    "torch.zeros_like({a})",
    "{a}.clone()",
]
VIEWS = [
    "{a}.transpose(1, 2)",
    "{a}.reshape(-1, 16).view(-1, 4, 4)",
    "{a}.flatten(1).unflatten(1, (4, 4))",
    "{a}.contiguous()",
    "{a}.float()",
    "{a}.detach()",
    "{a}[:, None][:, 0]",
    "{a}[:]",
]
WRITES = [
    "{a}.relu_()",
    "{a}.add_({b}.clone())",
    "{a}.mul_(0.5)",
    "{a}.copy_({b}.clone())",
    "{a}[:, 1] = {b}[:, 2].clone()",
    "{a}[:, 1:3, ::2] += 1",
    "{a}[0] = 3",
    "{a}.chunk(2, 2)[1].neg_()",
    "{a}.unbind(1)[2].zero_()",
    "{a}.diagonal(0, 1, 2).fill_(1)",
    "{a}.masked_fill_({b} > 0, 2)",
    "{a}.index_copy_(1, self.index, {b}[:, :2].clone())",
    "{a}[:, self.index] = {b}[:, 2:].clone()",
    "self.state.add_({a}.mean(0))",
    "self.state[1:3] = {a}[0, :2]",
    "self.state.copy_({a}[1])",
]


class Program(nn.Module):
    def __init__(self, seed, writes, folder):
        super().__init__()
        rng, draw = random.Random(seed), torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(4, 4, generator=draw) / 2)
        self.bias = nn.Parameter(torch.randn(4, generator=draw))
        self.register_buffer("state", torch.randn(4, 4, generator=draw))
        self.register_buffer("index", torch.tensor([3, 1]), persistent=False)
        names, lines = ["x", "y"], []
        for _ in range(12):
            kind = rng.choice([VALUES, VIEWS, WRITES if writes else VALUES])
            line = rng.choice(kind).format(a=rng.choice(names[-3:]), b=rng.choice(names))
            if kind is not WRITES:
                names.append(f"t{len(names)}")
                line = f"{names[-1]} = {line}"
            lines.append(line)
        results = ", ".join(dict.fromkeys([names[-1], *rng.sample(names, 2)]))
        self.text = "\n    ".join(["def forward(self, x, y):", *lines, f"return {results},"])
        path = folder / f"program_{seed}.py"
        path.write_text(self.text)
        scope = {"torch": torch, "F": F}
        exec(compile(self.text, str(path), "exec"), scope)
        self.function = scope["forward"]

    def forward(self, x, y):
        return self.function(self, x, y)
