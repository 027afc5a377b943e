"""Models that write to a cache."""

import torch
from torch import nn

SHAPE = (2, 3, 16, 4)


def write_at(cache, x, positions):
    cache.index_copy_(2, positions, x)


class Cached(nn.Module):
    """Calls ``write(cache, x, positions)`` on a buffer that isn't all zeros, then reads it."""

    def __init__(self, write=write_at, shape=SHAPE):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.arange(float(torch.Size(shape).numel())).sin().view(shape))

    def forward(self, x, positions):
        self.write(self.cache, x, positions)
        return self.cache.sum(2).cos()


class Given(nn.Module):
    """Writes to an input of three dimensions, and returns it."""

    def forward(self, cache, x, positions):
        cache[:, positions] = x
        return cache.sum(1), cache


def narrow_llama(layers=2, length=2048):
    """Hugging Face's own wrapper for export around a small random model."""
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 72, "intermediate_size": 96, "initializer_range": 0.2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=layers)).eval()
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    return TorchExportableModuleWithStaticCache(model, 1, length)
