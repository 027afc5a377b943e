"""How our converters sit beside Torch-TensorRT's and a user's, and what they mean for older Plans."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trtsplit
from tests.converters.layers.runner import Fn
from tests.converters.layers.values import Outdated
from tests.networks import on_networks_and_engines, through_networks
from tests.support import assert_same, engine_ops, lowered
from trtsplit.common.torch_schemas import with_defaults
from trtsplit.converters.engines import fingerprints
from trtsplit.converters.layers import catalog
from trtsplit.converters.torch_trt import internals

aten = torch.ops.aten
FIXTURES = Path(__file__).parents[2] / "fixtures"
COUNTS = (torch.tensor([2, 7]),)
DRY = {"min_block_size": 1, "dryrun": True, "check_values": False}


def test_the_catalog_imports_every_module_that_has_converters():
    source = Path(catalog.__file__)
    imports = [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.ImportFrom)]
    listed = {alias.name for node in imports if node.module == catalog.__package__ for alias in node.names}
    having = {path.stem for path in source.parent.glob("*.py") if "table import" in path.read_text()}
    assert having - {"catalog"} <= listed


def test_defaults_come_from_the_schema():
    assert with_defaults(aten.add.Tensor, ("a",), {"other": "b"}) == (["a", "b"], {"alpha": 1})
    assert with_defaults(aten.slice.Tensor, ("x", 1), {}) == (["x", 1, None, None, 1], {})


def test_the_registry_is_left_as_it_was():
    def state():
        entries = [{op: list(found) for op, found in part.items()} for part in internals.REGISTRY.registries]
        return entries, internals.TRTInterpreter.call_function

    before = state()
    trtsplit.compile(Fn(lambda x: x / 2), COUNTS, **DRY)
    with trtsplit.enabled():
        assert catalog.is_in_stock()
    assert state() == before and not catalog.is_in_stock()


def test_a_users_converter_comes_first_where_it_takes_the_node(register_converter):
    def by_two(node, settings):
        return node.args[1] == 2

    register_converter(
        aten.div.Tensor, lambda ctx, target, args, kwargs, name: args[0], capability_validator=by_two
    )
    compiled = trtsplit.compile(Fn(lambda x: (x / 2, x / 4)), COUNTS, **DRY)
    assert [found.tolist() for found in through_networks(compiled)(*COUNTS)] == [[2, 7], [0.5, 1.75]]


def test_drop_ins_count_on_our_converters_only_under_enabled():
    def ops():
        split, _ = trtsplit.fast_partition(lowered(Fn(lambda x: (x * 0.5).sin()), COUNTS), min_block_size=1)
        return engine_ops(split)

    assert ops() == ["sin"]
    with trtsplit.enabled():
        assert ops() == ["mul", "sin"]


def test_stocks_interpreter_uses_our_converters_under_enabled():
    gm = lowered(Fn(lambda x: x.float().expm1()), COUNTS)
    gm.graph.set_codegen(torch.fx.graph.CodeGen())

    def layers():
        spec = internals.torch_tensorrt.Input(shape=(2,), dtype=torch.int64)
        with internals.registry_settings(None):
            interpreter = internals.TRTInterpreter(gm, [spec])
            internals.define_network(interpreter)
        return {layer.type.name for layer in interpreter.ctx.net}

    with trtsplit.enabled():
        assert "SELECT" in layers()
    with internals.host.session():
        assert "SELECT" not in layers()


def test_our_converters_enter_the_engine_key(monkeypatch):
    before, read = fingerprints.own_code.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "division.py"))
    assert fingerprints.own_code.__wrapped__() != before


@on_networks_and_engines
def test_a_plan_of_edition_1_applies_and_gets_the_right_values(through):
    device = "cpu" if through is through_networks else "cuda"
    model, args = Outdated().eval(), tuple(x.to(device) for x in Outdated.inputs())
    plan = trtsplit.Plan.load(FIXTURES / "plan-v1-wrong-calls.json")
    compiled = trtsplit.compile(model, args, plan=plan, dryrun=True)
    assert compiled.plan.segments == plan.segments and plan.healed
    assert_same(through(compiled)(*args), model(*args))


def test_an_old_plan_names_its_wrong_calls_without_torch():
    code = "import sys, trtsplit; trtsplit.Plan.load(sys.argv[1]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, FIXTURES / "plan-v1-wrong-calls.json"]
    warning = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    for text in (
        "Compile the model again",
        "divides as integers",
        "wrong windows",
        "beyond float16",
        "negative",
    ):
        assert text in warning


@pytest.mark.parametrize("edition", [1, 2])
def test_other_plans_open_quietly(edition, warnings_logged):
    if edition == 1:
        trtsplit.Plan.load(FIXTURES / "plan-v1.json")
    else:
        trtsplit.Plan.from_json(trtsplit.compile(Fn(lambda x: x / 2), COUNTS, **DRY).plan.to_json())
    assert not warnings_logged()
