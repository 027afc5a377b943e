"""Models with branches, loops and recurrent layers."""

import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim


def rnd(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(len(shape)))


def eagerly(model):
    """Runs ``model`` as plain Python. Otherwise torch compiles each cond and loop, at every new shape."""

    def run(*args):
        with torch.compiler.set_stance("force_eager"):
            return model(*args)

    return run


class Branches(nn.Module):
    def __init__(self, inside=torch.relu):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (nn.Sequential(*[nn.Linear(16, 16) for _ in range(5)]) for _ in range(2))
        self.inside = inside

    def forward(self, x):
        return torch.cond(
            x.sum() > 0, lambda x: self.b(self.inside(self.a(x))), lambda x: self.b(x).sin(), (x,)
        )


#: An input of ``Branches`` for each branch.
EITHER_WAY = [(rnd(4, 16).abs(),), (-rnd(4, 16).abs(),)]


class Flow(nn.Module):
    """Runs ``function(self, x)``, which may use these layers on rows of four."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.a, self.b = nn.Sequential(nn.Linear(4, 4), nn.GELU()), nn.Linear(4, 4)
        self.register_buffer("scale", rnd(4))
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def nested_conds(m, x):
    def inner(x):
        return torch.cond(x[0, 0] > 1, lambda x: (m.a(x), x.sum(0)), lambda x: (x.clone(), m.scale * 2), (x,))

    return torch.cond(
        x.sum() > 0, inner, lambda x: (x @ m.b.weight.T * torch.tensor([1.0, 2, 3, 4]), x[1] + 1), (x,)
    )


def cond_on_a_size(m, x):
    return torch.cond(x.shape[0] > 4, lambda x: m.a(x) * x.shape[0], lambda x: m.b(x).flip(0), (x,))


def until_small(m, x):
    """Takes no trip if ``x`` is small already."""
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(
        lambda n, x: x.abs().max() > 1, lambda n, x: (n + 1, x * m.b(x).sigmoid() / 2), (start, x)
    )


def integer_carry(m, x):
    def body(i, total):
        return i + 1, m.a(total) + x[i]

    count, total = torch.while_loop(lambda i, _: (i < x.shape[0]) & (i < 7), body, (0, x[0].clone()))
    return total * count


def rows_by_index(m, x):
    def body(i, state, rows):
        n = i.item()
        torch._check(n >= 0)
        torch._check(n < x.shape[0])
        state, rows = m.a(state) + x[n], rows.clone()
        rows[n] = state
        return i + 1, state, rows

    start = (torch.tensor(0, device=x.device), x[0].clone(), torch.zeros_like(x))
    return torch.while_loop(lambda i, *_: i < x.shape[0], body, start)


def scan_backwards(m, x):
    return scan(lambda state, row: (m.a(state) + row, state * 2), x[0].clone(), x, reverse=True)


def cond_in_a_map(m, x):
    return map_rows(lambda row: torch.cond(row[0] > 0, lambda r: m.a(r), lambda r: r * m.scale, (row,)), x)


def loop_in_a_scan_in_a_cond(m, x):
    def halve(state, row):
        (state,) = torch.while_loop(lambda s: s.abs().max() > 1, lambda s: (s / 2,), (m.b(state) + row,))
        return state, state.sin()

    return torch.cond(x.sum() > 0, lambda x: scan(halve, x[0].clone(), x)[1], lambda x: x.cos(), (x,))


def sizes_from_outside(m, x):
    rows, total = x.shape[0], x.sum(0)
    return torch.cond(total[0] > 0, lambda y: y * rows, lambda y: y / rows + m.scale, (total,))


def bool_and_int32_carries(m, x):
    def body(done, count, x):
        return x.abs().max() < 1, count + 1, x / 2

    start = (
        torch.tensor(False, device=x.device),
        torch.tensor(0, dtype=torch.int32, device=x.device),
        x.half(),
    )
    return torch.while_loop(lambda done, count, _: ~done & (count < 5), body, start)[1:]


def attention_in_a_branch(m, x):
    def attend(x):
        heads = x[None, None].repeat(1, 2, 1, 8)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0, :, :4].contiguous()

    return torch.cond(x.sum() > 0, attend, torch.sin, (x,))


def loop_from_what_it_reads(m, x):
    """Both carries start as one tensor, which the body reads too."""
    z = m.b(x)
    return torch.while_loop(
        lambda i, *_: i < 3, lambda i, a, b: (i + 1, a + b + z, (a * b).sin()), (0, z, z)
    )[1:]


def scan_from_what_it_reads(m, x):
    z = x.sum(0).cos()
    return scan(lambda state, row: (state * z + row, state * 2), z, x)


def cond_on_views_that_returns_one(m, x):
    return torch.cond(x.sum() > 0, lambda a, b: a, lambda a, b: m.a(a) * b, (x, x[0]))


def counting_down(m, x):
    def body(i, total):
        return i + 1, total / 2 + x[1 - i] * (7 // (i + 1) + 5 % (i + 2)) + -i

    return torch.while_loop(lambda i, _: i < 2, body, (0, x[0].clone()))[1]


def loop_with_a_break(m, x):
    def body(state, row):
        state = m.b(m.a(m.b(state + row)).abs().add(1).sqrt().lgamma().tanh().mul(2).sin().cos())
        return state, state + 1

    return scan(body, x[0].clone(), x)


ROWS = ({0: Dim("rows", min=2, max=12)},)
#: Between them, these take every branch above, and no trip, one and many.
CALLS = [
    (rnd(3, 4) / 10,),
    (rnd(9, 4).abs() + 2,),
    (-rnd(2, 4).abs() * 9,),
    (rnd(5, 4).abs() / 5,),
    (rnd(6, 4),),
]
