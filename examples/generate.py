"""Compile a language model once for prefill and decode, save it, load it and generate text.

    python examples/generate.py "What is a compiler?"

Needs transformers. Without a GPU the engines are built and saved, but PyTorch runs their segments.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Collection

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import trtsplit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_LENGTH = 2048
#: The most tokens in one call. A longer prompt is fed in pieces.
MAX_PIECE = 256


def with_cache(model: nn.Module) -> nn.Module:
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    return TorchExportableModuleWithStaticCache(model.eval(), 1, CACHE_LENGTH)


def compile_decoder(decoder: nn.Module, **settings: object) -> trtsplit.CompiledModel:
    """The example has several tokens, since export would take a length of 1 for a constant."""
    length = torch.export.Dim("length", min=1, max=MAX_PIECE)
    return trtsplit.compile(
        decoder,
        kwargs={"input_ids": torch.ones(1, 8, dtype=torch.int64), "cache_position": torch.arange(8)},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        **settings,
    )


@torch.no_grad()
def generate(
    decoder: Callable[..., torch.Tensor], prompt: list[int], count: int, stop: Collection[int] = ()
) -> list[int]:
    """Up to ``count`` greedy tokens after ``prompt``."""
    tokens, done = list(prompt), 0
    while len(tokens) < min(len(prompt) + count, CACHE_LENGTH):
        piece = tokens[done : done + MAX_PIECE]
        logits = decoder(
            input_ids=torch.tensor([piece]), cache_position=torch.arange(done, done + len(piece))
        )
        done += len(piece)
        if done == len(tokens):
            tokens.append(int(logits[0, -1].argmax()))
            if tokens[-1] in stop:
                break
    return tokens[len(prompt) :]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens to generate")
    parser.add_argument("--folder", help="where to keep the compiled model")
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    if len(prompt) >= CACHE_LENGTH:
        parser.error(f"the prompt has {len(prompt)} tokens, and the cache holds {CACHE_LENGTH}")
    eager = with_cache(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32))

    with tempfile.TemporaryDirectory() as temporary:
        compile_decoder(eager).save(options.folder or temporary)
        decoder = trtsplit.load(options.folder or temporary)
        print(f"{decoder.plan!r}, with {len(decoder.plan.in_place)} caches written in place")
        tokens = generate(decoder, prompt, options.tokens, [tokenizer.eos_token_id])
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    if tokens != generate(eager, prompt, options.tokens, [tokenizer.eos_token_id]):
        raise SystemExit("Eager PyTorch gives other tokens.")
    print(f"Eager PyTorch gives the same {len(tokens)} tokens.")


if __name__ == "__main__":
    main()
