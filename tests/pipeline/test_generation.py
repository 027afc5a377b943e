"""Hugging Face's decoders with a static cache."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import trtsplit
from tests.decoders import narrow_llama
from tests.networks import on_networks_and_engines, through_networks

pytest.importorskip("transformers")
example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py")))


def step(token, position):
    return {"input_ids": torch.tensor([[token]]), "cache_position": torch.tensor([position])}


@on_networks_and_engines
def test_a_decode_step_moves_kilobytes(through):
    model = narrow_llama()
    compiled = trtsplit.compile(model, kwargs=step(1, 0), check_values=False)
    plan = compiled.plan
    assert len(plan.engines) == 1 and not plan.recovered
    assert [(w.target, w.nbytes) for w in plan.in_place] == [
        (f"{kind}_cache_{layer}", 3 * 8 * 4) for layer in range(2) for kind in ("key", "value")
    ]
    assert plan.engine_io_bytes < 4096 and trtsplit.Plan.from_json(plan.to_json()) == plan
    assert trtsplit.verify(compiled, model, kwargs=step(1, 0))
    assert not model.key_cache_0.any(), "compiling and verifying leave the model's cache alone"
    run = through(compiled)
    for position, token in enumerate((5, 17, 300)):
        assert_close(run(**step(token, position)), model(**step(token, position)), rtol=2e-2, atol=2e-2)
    assert_close(run.value_cache_1.cpu(), model.value_cache_1, rtol=2e-2, atol=2e-2)
    with pytest.raises(IndexError, match="2048"):
        run(**step(1, 2048))


@on_networks_and_engines
def test_one_model_prefills_and_decodes_as_eager_does(through, tmp_path):
    model = narrow_llama()
    compiled = example.compile_decoder(model, check_values=False)
    assert len(compiled.plan.engines) == 1 and len(compiled.plan.in_place) == 4
    compiled.save(tmp_path)
    run, loaded = through(compiled), trtsplit.load(tmp_path)
    for prompt in ([7], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5], list(range(example.MAX_PIECE + 1))):
        run.reset_state()
        expected = example.generate(model, prompt, 4)
        assert len(set(expected)) > 1
        assert example.generate(run, prompt, 4) == expected == example.generate(loaded, prompt, 4)
    assert run.runs == 13


@pytest.mark.slow
def test_the_example_gives_eagers_tokens(capsys):
    example.main(["--tokens", "12"])
    printed = capsys.readouterr().out
    assert "Paris" in printed and "the same" in printed and "60 caches written in place" in printed


def test_a_decoder_that_gives_its_position_as_a_size():
    from transformers import GenerationConfig, OPTConfig, OPTForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"vocab_size": 64, "hidden_size": 16, "ffn_dim": 32, "max_position_embeddings": 32}
    model = OPTForCausalLM(OPTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)).eval()
    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    ids, length = torch.tensor([[5, 2, 3, 9]]), torch.export.Dim("length", max=15)
    steps = [{"input_ids": ids[:, a:b], "cache_position": torch.arange(a, b)} for a, b in ((0, 3), (3, 4))]
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    decoder = TorchExportableModuleWithStaticCache(model, 1, 16)
    compiled = trtsplit.compile(decoder, (), steps[0], dynamic_shapes=shapes)
    assert len(compiled.plan.in_place) == 2
    run = through_networks(compiled)
    torch.testing.assert_close(torch.cat([run(**step) for step in steps], 1), model(ids).logits)
