"""Small models and plans, and the check that an expanded model matches the whole one."""

from collections import Counter

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

from tests.distributed.pool import mesh
from trtsplit.distributed import expand


class Block(nn.Module):
    """norm, up, ``middle``, down, and a residual."""

    def __init__(self, middle=torch.relu, width=12, hidden=24, bias=True):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden, bias=bias)
        self.down = nn.Linear(hidden, width, bias=bias)
        self.middle = middle

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))))


class Then(nn.Module):
    """``fn(first(x))``: the plan shards ``first``, and ``fn`` is what is being tested."""

    def __init__(self, fn, first=None):
        super().__init__()
        self.first, self.fn = first or nn.Tanh(), fn

    def forward(self, x):
        return self.fn(self.first(x))


def block_plan(prefix="", sequence=False):
    plan = {prefix + "up": ColwiseParallel(), prefix + "down": RowwiseParallel()}
    if sequence:
        plan[prefix + "norm"] = SequenceParallel()
        plan[prefix + "down"] = RowwiseParallel(output_layouts=Shard(1))
    return plan


def llama(layers=2, **config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=layers, vocab_size=64, use_cache=False, **sizes | config)
    return LlamaForCausalLM(config).eval()


def llama_plan(sequence=False, vocabulary=False):
    between = Shard(1) if sequence else Replicate()
    plan = {
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=between),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=between),
    }
    if sequence:
        plan |= {"model.layers.*.*_layernorm": SequenceParallel(), "model.norm": SequenceParallel()}
    if vocabulary:
        plan["model.embed_tokens"] = RowwiseParallel(output_layouts=between)
        plan["lm_head"] = ColwiseParallel()
    return plan


def collectives(graph):
    """How many of each collective ``graph`` has, by a short name."""
    names = (
        n.target.__name__ for n in graph.nodes if getattr(n.target, "namespace", "") == "_c10d_functional"
    )
    return Counter("_".join(name.split(".")[0].split("_")[:2]) for name in names if "wait" not in name)


def check(model, args, plan, dynamic_shapes=None, **options):
    """Expand ``model``, compare it with the whole one, and return it."""
    program = torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
    part = expand(program, mesh(), plan, **options)
    with torch.no_grad():
        torch.testing.assert_close(part(*args), model(*args), atol=1e-5, rtol=1e-4, equal_nan=True)
    return part
