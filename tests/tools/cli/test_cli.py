import json
import subprocess
import sys

import pytest
import torch

import trtsplit
from tests.cases import rnd
from tests.models import Stack
from trtsplit.tools.cli import main

SPEECH = "examples/speech.py:model"


@pytest.fixture
def cli(capsys):
    def run(*args):
        code = main([str(arg) for arg in args])
        return code, *capsys.readouterr()

    return run


def test_help_imports_no_torch():
    script = (
        "import sys, trtsplit.tools.cli as c; c.make_parser().format_help(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_compile_then_verify(cli, tmp_path):
    code, out, err = cli("compile", SPEECH, "-o", tmp_path / "out")
    assert code == 0 and "Built 2 engine(s)" in out and "Lowering ..." in err
    assert "took 2 from the cache" in cli("compile", SPEECH, "-o", tmp_path / "out")[1]
    code, out, _ = cli("verify", SPEECH, tmp_path / "out")
    assert code == 0 and "Matches eager" in out
    other = tmp_path / "other_speech.py"
    other.write_text(
        "from examples.speech import model\n"
        "def changed():\n    m, args = model()\n    m.head.bias.data[0] += 1\n    return m, args\n"
    )
    code, out, _ = cli("verify", f"{other}:changed", tmp_path / "out")
    assert code == 3 and "First divergence: _run_on_acc_2" in out


def test_a_pt2_and_the_placement_flags(cli, tmp_path):
    torch.export.save(torch.export.export(Stack(), (rnd(4, 4),)), tmp_path / "m.pt2")
    flags = "--torch-executed-ops aten.gelu,tanh --min-block-size 1 --no-use-fast-partitioner --max-engines 3"
    code, out, err = cli("plan", tmp_path / "m.pt2", "--json", "--max-engine-bytes", "1MiB", *flags.split())
    plan = trtsplit.Plan.from_json(out)
    assert (code, plan.partitioner, len(plan.engines), plan.settings.max_engine_bytes) == (
        0,
        "global",
        3,
        1 << 20,
    )
    assert "warning: torch_executed_ops: 'aten.tanh' matches nothing" in err


@pytest.mark.parametrize("model", ["torchvision:squeezenet1_1", "timm:test_resnet"])
def test_hub_models(cli, model):
    code, out, _ = cli(
        "plan", model, "--input", "2x3x64x64", "--dynamic", "0=1..8", "--random-weights", "--json"
    )
    sizes = next(node["shape"] for node in json.loads(out)["nodes"] if node["role"] == "input")
    assert code == 0 and isinstance(sizes[0], str) and sizes[1:] == [3, 64, 64]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.pt2"], "missing.pt2 doesn't exist"),
        (["{tmp}/bad.pt2"], "not a .pt2 archive"),
        (["missing.py:f"], "missing.py doesn't exist"),
        (["examples/speech.py"], "examples/speech.py:FUNCTION"),
        (["examples/speech.py:modell"], "Did you mean model?"),
        (["no_such_module:f"], "No module named"),
        (["os:getcwd"], "must return (model, args)"),
        (["timm:resnet18"], "--input"),
        (["torchvision:resnet5", "--input", "1x3x8x8"], "Did you mean resnet50?"),
        ([SPEECH, "--input", "2x3"], "can't be exported"),
        ([SPEECH, "--input", "1x4000", "--dynamic", "0=1..4"], "must be from 2 to 4"),
        ([SPEECH, "--set", "workspace=1"], "Did you mean 'workspace_size'?"),
        ([SPEECH, "--require-full-compilation"], "_fft_r2c"),
    ],
)
def test_errors_are_short_and_name_the_cause(cli, tmp_path, args, message):
    (tmp_path / "bad.pt2").write_text("nonsense")
    code, _, err = cli("compile", *(arg.format(tmp=tmp_path) for arg in args), "-o", tmp_path / "out")
    assert code == 1 and message in err.partition("error: ")[2] and not (tmp_path / "out").exists()


def test_a_missing_extra_names_the_fix(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    code, _, err = cli("plan", "timm:resnet18", "--input", "1x3x8x8")
    assert code == 1 and 'pip install ".[models]"' in err


def test_dynamic_can_name_an_optimal_size(tmp_path):
    (tmp_path / "m.py").write_text("import torch\ndef f(): return torch.nn.Tanh(), (torch.ones(4, 2),)")
    flags = [
        "--dynamic",
        "0=1..1..16",
        "--min-block-size",
        "1",
        "--no-cache",
        "-q",
        "-o",
        str(tmp_path / "out"),
    ]
    assert main(["compile", f"{tmp_path}/m.py:f", *flags]) == 0
    (profile,) = trtsplit.load(tmp_path / "out").plan.profiles
    assert (profile.least, profile.optimal, profile.most) == ((1, 2), (1, 2), (16, 2))
