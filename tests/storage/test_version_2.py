"""What 0.2.0 stored opens whole, and its Plan still applies."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import trtsplit
from tests.networks import through_networks
from tests.storage.version_2 import Stored, call, shapes
from tests.support import assert_matches

FIXTURES = Path(__file__).parent.parent / "fixtures"
CALLS = [call(3, 0), call(1, 3, sign=-1), call(2, 4)]


def test_the_plan_opens_whole_and_applies():
    stored, plan = (
        json.loads((FIXTURES / "plan-v2.json").read_text()),
        trtsplit.Plan.load(FIXTURES / "plan-v2.json"),
    )
    assert json.loads(plan.to_json()) == stored
    assert plan.edition == 2 and plan.checked and plan.in_place and plan.profiles and plan.bodies
    compiled = trtsplit.compile(Stored().eval(), CALLS[0], dynamic_shapes=shapes(), plan=plan, dryrun=True)
    run, eager = through_networks(compiled), Stored().eval()
    for args in CALLS:
        assert_matches(run, eager, args)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its engines are for one version of TensorRT")
def test_the_folder_opens_with_its_state(tmp_path):
    shutil.unpack_archive(FIXTURES / "folder-v2.tar.xz", tmp_path, filter="data")
    loaded, eager = trtsplit.load(tmp_path), Stored().eval()
    assert loaded.engines.keys() == loaded.plan.all_engines.keys()
    eager(*CALLS[0])  # it was saved after this call
    for args in CALLS[1:]:
        assert_matches(loaded, eager, args)
    loaded.reset_state()
    assert_matches(loaded, Stored().eval(), CALLS[2])
