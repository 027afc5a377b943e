import json
import subprocess
import sys
from pathlib import Path

import pytest

import trtsplit
from tests.tools.plans import NASTY, layered, nasty_plan, plan_of
from trtsplit.converters.torch_trt import host
from trtsplit.tools import cli
from trtsplit.tools.cli import report_commands

ROOT = Path(__file__).parents[3]
needs_tensorrt = pytest.mark.skipif(not host.is_installed(), reason="needs Torch-TensorRT")

MODEL = """
import torch
WIDE = torch.ones(4, dtype=torch.float64)
class Net(torch.nn.Module):
    def forward(self, x):
        x = x.sin().cos()
        x = (x * WIDE).exp().float()
        return x.sin().cos()

def model():
    return Net(), (torch.ones(2, 4),)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that has plan.json (9 engines), better.json (1) and a model."""
    monkeypatch.chdir(tmp_path)
    layered(8).save("plan.json")
    layered(8, refused=()).save("better.json")
    Path("report_net.py").write_text(MODEL)

    def run(*argv):
        try:
            code = cli.main(argv)
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_the_summary(run):
    code, out, _ = run("plan", "plan.json")
    assert code == 0 and out.startswith(
        "9 engines, lower bound 9; 75.0% of ops in TensorRT; 2.3 kB of engine I/O"
    )
    for text in (
        "8 ops: the support predicate refuses aten.erfinv.default",
        "aten.erfinv in layers.*.erfinv",
        "model.py:16: x = x.erfinv()",
        "1. Support aten.erfinv: 9 engines become 1",
        "1 (now)",
    ):
        assert text in out


@pytest.mark.parametrize(
    "flags, failure",
    [
        ("--fail-above-engines 9 --fail-below-ops 75% --baseline plan.json", ""),
        ("--fail-above-engines 8", "9 engines; the limit is 8"),
        ("--fail-above-engines 0", "9 engines; the limit is 0"),
        ("--fail-below-ops 0.7501", "75.00% of ops in TensorRT; the limit is 75.01%"),
        ("--baseline better.json", "9 engines; the baseline has 1"),
    ],
)
def test_checks_for_ci(run, flags, failure):
    code, out, err = run("plan", "plan.json", "--json", *flags.split())
    assert code == (3 if failure else 0) and failure in err and bool(err) == bool(failure)
    assert out == Path("plan.json").read_text()


def test_a_baseline_passes_a_better_plan_and_fails_one_with_no_engine(run):
    layered(8, min_block_size=50).save("none.json")
    assert run("plan", "better.json", "--baseline", "plan.json")[0] == 0
    code, _, err = run("plan", "none.json", "--baseline", "plan.json")
    assert code == 3 and "0.0% of ops in TensorRT; the baseline has 75.0%" in err


def test_the_share_of_flops_is_checked(run):
    plan = trtsplit.Plan.load("plan.json")
    data = json.loads(plan.to_json())
    for node in data["nodes"]:
        node["flops"] = {"relu_default": 100, "erfinv_default": 300}.get(node["name"], 0)
    Path("flops.json").write_text(json.dumps(data))
    assert [run("plan", "flops.json", "--fail-below-flops", limit)[0] for limit in ("25%", "26%")] == [0, 3]


@pytest.mark.parametrize(
    "argv, code, message",
    [
        ("plan missing.json", 1, "Can't read the Plan missing.json"),
        ("plan missing", 1, "missing doesn't exist"),
        ("plan .", 1, "has no manifest.json"),
        ("plan plan.json --min-block-size 2", 1, "--min-block-size can't apply"),
        ("plan plan.json --baseline gone.json", 1, "gone.json"),
        ("plan plan.json --fail-below-flops 90%", 1, "FLOP formula"),
        ("plan plan.json --fail-below-ops 95", 2, "95% or 0.95"),
        ("plan plan.json --fail-above-engines -1", 2, "whole number"),
        ("visualize plan.json -o plan.json", 2, "must end in .html, .svg or .dot"),
        ("diff plan.json", 1, "Give a second Plan"),
        ("explain plan.json layers.3.erfinf", 1, "Did you mean 'layers.3.erfinv'"),
    ],
)
def test_refusals_name_the_cause(run, argv, code, message):
    found, _, err = run(*argv.split())
    assert found == code and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom and crlf", "sorted keys", "utf-16"],
)
def test_a_plan_saved_by_an_editor_reads_the_same(run, save):
    Path("edited.txt").write_bytes(save(Path("plan.json").read_text()))
    assert run("plan", "edited.txt") == run("plan", "plan.json")


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ('"min_engines": 9', '"min_engines": "9"', "min_engines must be a whole number"),
        ('"segments": [', '"segments": [,', "is not JSON"),
        ('"inputs": ["x"], "outputs"', '"inputs": ["y"], "outputs"', "unknown node 'y'"),
    ],
)
def test_a_malformed_plan_is_refused_and_the_old_report_stays(run, old, new, cause):
    Path("bad.json").write_text(Path("plan.json").read_text().replace(old, new))
    Path("report.html").write_text("yesterday's")
    code, _, err = run("visualize", "bad.json")
    assert code == 1 and cause in err and Path("report.html").read_text() == "yesterday's"


def test_the_suffix_picks_the_format(run):
    for name, start in {"out/r.html": "<!doctype html>", "r.SVG": "<svg", "r.dot": "digraph"}.items():
        assert run("visualize", "plan.json", "-o", name)[0] == 0
        assert Path(name).read_text("utf-8").startswith(start)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("erfinv_default_2", ["runs in PyTorch, in _run_on_gpu_5", "model.py:16", "9 engines become 1"]),
        ("relu_default_2", ["in _run_on_acc_4", "after:  erfinv_default_1", "before: erfinv_default_2"]),
        ("layers.1", ["Module layers.1: 4 nodes", "3 in TensorRT, in _run_on_acc_2, _run_on_acc_4"]),
        ("3.tanh", ["tanh_default_3 (aten.tanh.default) runs in TensorRT"]),
        ("layers.*.tanh", ["8 in TensorRT"]),
        ("torch.ops.aten.erfinv", ["8 in PyTorch", "predicate refuses"]),
        ("ErfinvLayer", ["Module class ErfinvLayer: 8 nodes"]),
        ("model.py:16", ["8 in PyTorch"]),
        ("_run_on_acc_2", ["Segment _run_on_acc_2: 3 nodes"]),
        ("x", ["x is an input of the graph."]),
    ],
)
def test_explain(run, name, expected):
    code, out, _ = run("explain", "plan.json", name)
    assert code == 0 and [text for text in expected if text not in out] == []


def test_explain_gives_a_fix_that_the_advice_leaves_out():
    plan = plan_of("relu erfinv" + " relu" * 40, min_block_size=5)
    assert "Set min_block_size=1: 1 engine becomes 2" in plan.explain("relu_default")


def test_diff(run):
    code, out, _ = run("diff", "plan.json", "better.json")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0 and "engines 9 1 -8" in lines and "ops in TensorRT 75.0% 100% +25 points" in lines
    assert "8 -> 0: the support predicate refuses aten.erfinv.default (model.py:16)" in lines
    assert "PyTorch -> TensorRT: 8 nodes" in out
    assert run("diff", "plan.json", "better.json", "--exit-code")[0] == 3
    code, out, _ = run("diff", "plan.json", "plan.json", "--exit-code")
    assert code == 0 and "The plans are the same." in out


def test_diff_of_two_graphs_matches_no_nodes_by_name(run):
    layered(3, min_block_size=2).save("short.json")
    out = run("diff", "plan.json", "short.json")[1]
    assert "The graphs differ" in out and "min_block_size: 1 -> 2" in out and "moved" not in out


def test_names_send_no_control_code_to_the_terminal(run):
    nasty_plan(NASTY[-1]).save("nasty.json")
    for argv in (("plan",), ("explain", "erfinv_default"), ("diff", "plan.json")):
        code, out, _ = run(argv[0], "nasty.json", *argv[1:])
        assert code == 0 and "bell\\x07\\x1b" in out and out.replace("\n", "").isprintable()


def without_torch(*argv):
    code = "import sys; from trtsplit.tools.cli import main; code = main(sys.argv[1:]); "
    code += "assert not {'torch', 'tensorrt', 'torch_tensorrt'} & set(sys.modules); sys.exit(code)"
    return subprocess.run(
        [sys.executable, "-c", code, *argv], capture_output=True, text=True, check=True
    ).stdout


def test_stored_plans_need_no_torch(run):
    layered(8, use_fast_partitioner=False).save("global.json")
    assert "9 engines become 1" in without_torch("plan", "global.json")
    assert "partitioner: fast -> global" in without_torch("diff", "plan.json", "global.json")


def test_the_script(run):
    script = ROOT / "tools" / "visualize_partitions.py"
    subprocess.run([sys.executable, script, "plan.json", "-o", "a.html"], check=True, capture_output=True)
    run("visualize", "plan.json", "-o", "b.html")
    assert Path("a.html").read_bytes() == Path("b.html").read_bytes()


@needs_tensorrt
def test_a_model_is_planned_again_to_settle_an_estimate(run):
    argv = ("plan", "report_net.py:model", "--min-block-size", "2")
    code, out, _ = run(*argv)
    assert code == 0 and "Run float64 as float32: 2 engines become 1\n" in out
    assert (
        "report_net.py:7: x = (x * WIDE).exp().float()" in out and "# command line: --truncate-double" in out
    )
    assert "2 engines become about 1" in run(*argv, "--no-replan")[1]
    assert run(*argv, "--truncate-double")[1].startswith("1 engine,")


@needs_tensorrt
def test_a_large_model_is_planned_again_only_for_its_first_suggestion(run, monkeypatch):
    monkeypatch.setattr(report_commands, "REPLAN_NODES", 0)
    argv = ("plan", "report_net.py:model", "--min-block-size", "3", "--torch-executed-ops", "aten.cos")
    once, always = (run(*argv, *more)[2].count("Checking the advice") for more in ((), ("--replan",)))
    assert once == 1 < always


@needs_tensorrt
def test_one_model_compares_the_partitioners(run):
    code, out, _ = run("diff", "report_net.py:model", "--min-block-size", "2")
    assert code == 0 and "partitioner: fast -> global" in out


@needs_tensorrt
def test_a_saved_folder_is_drawn_without_torch(run):
    assert run("compile", "report_net.py:model", "--min-block-size", "2", "-o", "saved")[0] == 0
    assert without_torch("visualize", "saved").startswith("2 engines")
    assert "TensorRT doesn&#x27;t compute in float64" in Path("report.html").read_text("utf-8")
