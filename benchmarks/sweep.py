"""What breaks real architectures into several engines, and whether their networks compute eager's values.

    python -m benchmarks.sweep [NAME ...]

Plans each model as compile does, without healing, and without the value check. Evaluates its networks on the
CPU and compares the outputs with eager's, which checks the conversion and not TensorRT's kernels. Prints
Markdown tables, and exits with 1 if a model differs or can't be planned. Weights are random, nothing is
downloaded and no engine is built. Needs torchvision, timm and transformers.
"""

import argparse
import collections
import functools
import sys
import time
from typing import NamedTuple

import torch

import trtsplit
from benchmarks.models import from_config, from_timm, from_torchvision, image, tokens
from tests.networks import through_networks
from trtsplit.errors import summary

TOLERANCE = 1e-4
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


class Result(NamedTuple):
    plan: trtsplit.Plan
    unhealed: trtsplit.Plan
    unchecked: trtsplit.Plan  # made with check_values=False
    error: float  # of the outputs through the networks, as a share of the norm of eager's


def caught(plan):
    """The ops whose conversion the value check found wrong."""
    return {entry.subject for entry in plan.recovered if entry.stage == "values"}


@torch.no_grad()
def enliven(model, args):
    """Give eager's outputs, once every layer shows in them.

    Untrained, many scale a branch by zero or let the signal die out.
    """

    def rescale(norm, inputs):
        norm.running_var.fill_(inputs[0].square().mean())

    for weight in model.parameters():
        if not weight.any():
            weight.normal_(std=0.1)
    norms = [module for module in model.modules() if getattr(module, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(rescale) for norm in norms]
    expected = model(*args)
    for hook in hooks:
        hook.remove()
    return expected


def measure(builder):
    torch.manual_seed(0)
    model, args = builder()
    expected = enliven(model, args).double()
    compile_ = functools.partial(
        trtsplit.compile, torch.export.export(model, args), args, dryrun=True, min_block_size=1
    )
    compiled = compile_()
    plan = compiled.plan
    with torch.no_grad():
        actual = through_networks(compiled)(*args).double()
    # A setting that changed nothing needs no second compile.
    return Result(
        plan,
        compile_(heal=False).plan if plan.healed else plan,
        compile_(check_values=False).plan if caught(plan) else plan,
        float((actual - expected).norm() / expected.norm()) if not torch.equal(actual, expected) else 0.0,
    )


def print_row(name, result):
    plan = result.plan
    engines = [len(side.engines) for side in (plan, result.unchecked, result.unhealed)]
    names = [
        {h.rule for h in plan.healed},
        caught(plan),
        {entry.op for entry in plan.unchecked},
        breaks(plan),
    ]
    cells = [name, *engines, f"{result.error:.0e}", *(", ".join(sorted(found)) for found in names)]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_totals(results):
    found = collections.Counter(op for result in results for op in breaks(result.unhealed))
    remaining = collections.Counter(op for result in results for op in breaks(result.plan))
    print("\n| Op | Models it breaks | After healing |\n|---|---|---|")
    for op in sorted(found, key=lambda op: (-found[op], op)):
        print(f"| {op} | {found[op]} | {remaining[op]} |")
    print()
    for side, label in enumerate(("By default", "Without healing", "Without the value check")):
        plans = [result[side] for result in results]
        whole, engines = sum(not plan.fallbacks for plan in plans), sum(len(plan.engines) for plan in plans)
        print(f"{label}: {whole} wholly in TensorRT, {engines} engines in all.")


def main():
    builders = sample()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="models to plan (default: all)")
    names = parser.parse_args().names or list(builders)
    if unknown := [name for name in names if name not in builders]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(builders)}")

    results = []
    print(
        "| Model | Engines | No check | No healing | Error | Rules | Caught | Unchecked | Still in PyTorch |"
    )
    print("|---" * 9 + "|")
    for name in names:
        try:
            results.append(measure(builders[name]))
        except Exception as error:
            print(f"{name} was left out: {summary(error)}", file=sys.stderr)
            continue
        print_row(name, results[-1])
    print_totals(results)
    matching = sum(result.error <= TOLERANCE for result in results)
    print(
        f"{matching} of {len(names)} models match eager through their networks, to {TOLERANCE:.0e} in norm. "
        f"That took {time.process_time():.0f} CPU seconds."
    )
    return int(matching < len(names))


if __name__ == "__main__":
    sys.exit(main())
