"""Which ops break real architectures into several engines, and what healing leaves of that.

    python -m benchmarks.sweep [NAME ...]

Plans each model with and without healing, and prints two Markdown tables. Weights are random, nothing is
downloaded and no engine is built. Needs torchvision, timm and transformers.
"""

import argparse
import collections
import functools
import sys
import time

import torch

import trtsplit
from benchmarks.models import from_config, from_timm, from_torchvision, image, tokens
from trtsplit.errors import summary

TORCHVISION = """
    alexnet convnext_tiny efficientnet_b0 googlenet mnasnet0_5 mobilenet_v3_small regnet_y_400mf resnet18
    shufflenet_v2_x0_5 squeezenet1_1 vit_b_32
"""
TIMM = """
    convit_tiny crossvit_tiny_240 deit_tiny_patch16_224 dla34 eca_nfnet_l0 edgenext_xx_small ese_vovnet19b_dw
    ghostnet_050 hgnetv2_b0 legacy_seresnet18 levit_128s mixer_s32_224 mobilevit_xxs mobilevitv2_050
    pit_ti_224 poolformer_s12 pvt_v2_b0 repvgg_a0 resnest14d resnet18d selecsls42 skresnet18 tresnet_m
    volo_d1_224
"""
TEXT = """
    albert bert bloom convbert deberta-v2 distilbert electra falcon fnet gemma2 gpt2 gpt_neox gpt_oss gptj
    granitemoe jetmoe llama mixtral mpnet mpt olmoe opt phi phimoe qwen2_moe qwen3 roberta roformer xlm
"""
VISION = "beit dinov2 vit"
AUDIO = "hubert wav2vec2"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "rotary_dim": 8,
    "vocab_size": 512,
    "pad_token_id": 0,
    "use_cache": False,
}


def small_transformer(kind, inputs):
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(kind)
    return from_config(kind, inputs(), **{key: n for key, n in SMALL.items() if hasattr(defaults, key)})


def sample():
    """Name to builder."""
    builders = {name: functools.partial(from_torchvision, name) for name in TORCHVISION.split()}
    for name in TIMM.split():
        builders[name] = functools.partial(from_timm, name, 240 if name.endswith("240") else 224)
    for kinds, inputs in [(TEXT, tokens), (VISION, image), (AUDIO, lambda: (torch.randn(1, 4000),))]:
        builders |= {kind: functools.partial(small_transformer, kind, inputs) for kind in kinds.split()}
    return builders


def breaks(plan):
    """The ops that are in PyTorch on their own account."""
    return {node.op for node in plan.fallbacks if node.causes and node.role == "compute"}


def plans(builder):
    """The plans without and with healing."""
    torch.manual_seed(0)
    program = torch.export.export(*builder())
    plan = functools.partial(
        trtsplit.compile, program, program.example_inputs[0], dryrun=True, min_block_size=1
    )
    before = plan(heal=False).plan
    return before, plan(heal=True).plan if before.fallbacks else before


def main():
    builders = sample()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="models to plan (default: all)")
    names = parser.parse_args().names or list(builders)
    if unknown := [name for name in names if name not in builders]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(builders)}")

    results = {}
    print("| Model | Engines | Healed | Rules | Still in PyTorch |\n|---|---|---|---|---|")
    for name in names:
        try:
            before, after = results[name] = plans(builders[name])
        except Exception as error:
            print(f"{name} was left out: {summary(error)}", file=sys.stderr)
            continue
        if before.fallbacks:
            rules, left = ", ".join(sorted({h.rule for h in after.healed})), ", ".join(sorted(breaks(after)))
            print(f"| {name} | {len(before.engines)} | {len(after.engines)} | {rules} | {left} |", flush=True)

    sides = list(zip(*results.values())) or [(), ()]
    found, remaining = (collections.Counter(op for plan in side for op in breaks(plan)) for side in sides)
    print("\n| Op | Models it breaks | After healing |\n|---|---|---|")
    for op in sorted(found, key=lambda op: (-found[op], op)):
        print(f"| {op} | {found[op]} | {remaining[op]} |")
    print(f"\n{len(results)} of {len(names)} models planned in {time.process_time():.0f} CPU seconds.")
    for label, side in zip(("Without healing", "With healing"), sides):
        whole, engines = sum(not plan.fallbacks for plan in side), sum(len(plan.engines) for plan in side)
        print(f"{label}: {whole} wholly in TensorRT, {engines} engines in all.")


if __name__ == "__main__":
    main()
