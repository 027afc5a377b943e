"""The converter that the advice offers, copied to a file as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trtsplit
from trtsplit.converters.torch_trt import host
from trtsplit.partitioners.placement.options import Options
from trtsplit.partitioners.placement.table import Cause
from trtsplit.partitioners.plan_records import PlanNode
from trtsplit.tools import cli
from trtsplit.tools.advice.fixes import find_fixes, snippet

pytestmark = pytest.mark.skipif(not host.is_installed(), reason="needs Torch-TensorRT")

MODEL = """
import torch

@torch.library.custom_op("defined_late::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

same.register_fake(torch.empty_like)

class Net(torch.nn.Module):
    def forward(self, x):
        return same(x.sin()).cos()

def model():
    return Net(), (torch.ones(2, 4),)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds the model, and the offered converter with a body."""
    op = "defined_late.same.default"
    cause = Cause("no_converter", op, "")
    plan = trtsplit.Plan("fast", Options(), "", 0, None, (), (PlanNode("n", op, "compute", causes=(cause,)),))
    code = snippet(plan, find_fixes(plan))
    body = "return ctx.net.add_identity(args[0]).get_output(0)"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("late_converter.py").write_text(code.replace("raise NotImplementedError", body))
    Path("late_net.py").write_text(MODEL)


def test_it_registers_with_import_before_the_model_defines_its_op(folder, capsys):
    flags = ["--import", "late_converter.py", "--min-block-size", "1", "--json"]
    assert cli.main(["plan", "late_net.py:model", *flags]) == 0
    assert [segment["engine"] for segment in json.loads(capsys.readouterr().out)["segments"]] == [True]


def test_it_registers_in_a_plain_script(folder):
    script = (
        "import late_converter, late_net, trtsplit\n"
        "print(trtsplit.compile(*late_net.model(), dryrun=True, min_block_size=1).plan.op_coverage)"
    )
    paths = [str(Path(trtsplit.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["1.0"], done.stderr


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("aten.relu", {}, "takes one overload"),
        (torch.ops.aten.relu, {}, "takes one overload"),
        ("aten.relu.Tensor", {}, "overloads are default"),
        ("aten.relu.default", {"prio": 1}, "unexpected keyword argument 'prio'"),
    ],
)
def test_mistakes_are_named(op, options, message):
    with pytest.raises(trtsplit.SettingsError, match=message):
        trtsplit.register_converter(op, **options)(lambda *args: None)
