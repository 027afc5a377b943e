"""Shards a Llama with grouped-query attention, builds each rank's engines, and checks the result.

torchrun --nproc-per-node 2 examples/tensor_parallel_llama.py [--model NAME] [--output FOLDER]

Only rank 0 ever holds the whole model. With a GPU for each rank it uses NCCL and runs the engines.
Without one it uses gloo: the engines are built all the same, and their segments run in PyTorch.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import trtsplit
from trtsplit.distributed import expand, scatter_weights

PLAN = {
    "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.gate_proj": ColwiseParallel(),
    "model.layers.*.mlp.up_proj": ColwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}
SMALL = LlamaConfig(
    num_hidden_layers=2,
    hidden_size=256,
    intermediate_size=512,
    num_attention_heads=8,
    num_key_value_heads=4,
    vocab_size=1024,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Hugging Face name or folder; by default a small random Llama")
    parser.add_argument("--output", help="save each rank's engines in FOLDER/rank0, FOLDER/rank1, ...")
    options = parser.parse_args()

    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if 0 < torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error("each rank needs a GPU of its own; set CUDA_VISIBLE_DEVICES='' to use none")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    rank = dist.get_rank()

    # Export and expand on the meta device, which needs no weights.
    config = AutoConfig.from_pretrained(options.model) if options.model else SMALL
    config.use_cache = False
    ids = torch.randint(config.vocab_size, (2, 32), generator=torch.Generator().manual_seed(0))
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    part = expand(torch.export.export(empty, (ids.to("meta"),)), mesh, PLAN)

    # Rank 0 loads the checkpoint and sends each rank its shard.
    checkpoint = None
    if rank == 0:
        if options.model:
            whole = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        else:
            whole = AutoModelForCausalLM.from_config(config).eval()
        checkpoint = whole.state_dict() | dict(whole.named_buffers())
    scatter_weights(part, checkpoint)

    compiled = trtsplit.compile(part, (ids.to(device),))
    logits = compiled(ids.to(device)).logits.cpu()
    if options.output:
        compiled.save(os.path.join(options.output, f"rank{rank}"))

    reductions = sum("all_reduce" in node.op for node in compiled.plan.fallbacks)
    size = sum(map(len, compiled.engines.values())) / 1e6
    print(
        f"rank {rank}: {len(compiled.engines)} engines ({size:.1f} MB), "
        f"{reductions} all-reduces in {config.num_hidden_layers} layers\n",
        end="",
    )
    if rank == 0:
        with torch.no_grad():
            expected = whole(ids).logits
        tolerance = 1e-2 if device == "cuda" else 1e-4  # engines may use TF32
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)
        ran = "as engines" if device == "cuda" else "in PyTorch"
        print(f"matches one device to {(logits - expected).abs().max():.1e}, with the segments run {ran}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
