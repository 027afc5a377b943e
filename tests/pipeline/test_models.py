"""Whole real models: ``pytest -m slow``. The pretrained ones download from Hugging Face."""

import copy

import pytest
import torch

import trtsplit
from benchmarks.models import FORCED, NATURAL
from tests.support import assert_same
from trtsplit.tools.cli import main

pytestmark = pytest.mark.slow
MOST_ENGINES = {"nfnet": 1, "rt_detr": 1, "volo": 5}


@pytest.mark.parametrize("name", NATURAL)
def test_natural_models_build_and_match(name):
    torch.manual_seed(0)
    model, args = NATURAL[name]()
    compiled = trtsplit.compile(model, args)
    assert 0 < len(compiled.engines) == len(compiled.plan.engines) <= MOST_ENGINES.get(name, 13)
    assert compiled.plan.flop_coverage >= 0.9
    assert (result := trtsplit.verify(compiled, model, args)), str(result)


def test_bert_with_dynamic_batch_and_length(tmp_path):
    from transformers import BertForMaskedLM

    name = "google-bert/bert-base-uncased"
    flags = "--input input_ids=2x16 --input attention_mask=2x16 --dynamic 0=1..8 --dynamic 1=2..512"
    assert (
        main(
            [
                "compile",
                f"hf:{name}",
                "-o",
                str(tmp_path),
                "--torch-executed-ops",
                "gelu",
                "--no-cache",
                *flags.split(),
            ]
        )
        == 0
    )
    loaded, model = trtsplit.load(tmp_path), BertForMaskedLM.from_pretrained(name).eval()
    assert len(loaded.engines) == len(loaded.plan.engines) == 12 and not loaded.plan.recovered
    for shape in ((1, 5), (3, 40)):
        inputs = {
            "input_ids": torch.randint(1000, 9000, shape),
            "attention_mask": torch.ones(shape, dtype=torch.int64),
        }
        inputs["attention_mask"][0, -2:] = 0
        tolerance = 0.1 if torch.cuda.is_available() else 1e-4
        assert_same(loaded(**inputs).logits, model(**inputs).logits, rtol=tolerance, atol=tolerance)


def test_one_changed_layer_of_llama_rebuilds_one_engine(tmp_path):
    (model, args), ops = FORCED["llama32"][0](), FORCED["llama32"][1]
    assert trtsplit.compile(model, args, torch_executed_ops=ops, cache_dir=tmp_path).stats["built"] == 33
    changed = copy.deepcopy(model)
    changed.model.layers[7].mlp.up_proj.weight.data.mul_(2)
    stats = trtsplit.compile(changed, args, torch_executed_ops=ops, cache_dir=tmp_path).stats
    assert (stats["built"], stats["cached"]) == (1, 32)
