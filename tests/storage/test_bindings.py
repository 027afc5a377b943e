"""A folder's bindings.json is enough to run its engine without trtsplit."""

import json

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtsplit
from tests import flow_models as flow
from tests.cases import Fn, rnd
from tests.decoders import Cached, Given
from tests.runtime.boundaries import SETTINGS
from trtsplit.converters.engines.network import Network
from trtsplit.converters.evaluator.evaluate import Evaluator
from trtsplit.converters.evaluator.steps import shape_of
from trtsplit.pipeline.networks import converting


@pytest.fixture
def described(tmp_path):
    def describe(model, *args, **settings):
        compiled = trtsplit.compile(model, *args, **SETTINGS, check_values=False, **settings)
        compiled.save(tmp_path / "a", engine_weights=False)
        trtsplit.load(tmp_path / "a").save(tmp_path / "b")
        first, second = (json.loads((tmp_path / name / "bindings.json").read_text()) for name in "ab")
        assert first == second and all((tmp_path / "a" / e["file"]).exists() for e in first["engines"])
        return compiled, first

    return describe


def evaluator_of(compiled, engine):
    """The first engine's network, after checking that its bindings are as described."""
    build = compiled._job.request.build
    with converting(build):
        network = Network(compiled._parts.split._run_on_acc_0, build)
        network.seal()
    evaluator = Evaluator(network)
    for side in ("inputs", "outputs"):
        said = [(b["binding"], [n if isinstance(n, int) else -1 for n in b["shape"]]) for b in engine[side]]
        assert said == [(wire.name, list(shape_of(wire))) for wire in getattr(evaluator.steps, side)]
    return evaluator


class Nested(nn.Module):
    def forward(self, unused, batch, *, mask):
        late = (mask * 2).sin()
        return {"sum": batch["x"][0].cos().sum(1), "both": (late, late)}


def test_a_whole_model(described):
    rows = {0: Dim("rows", min=1, max=8)}
    args, kwargs = (rnd(2), {"x": [rnd(3, 4)]}), {"mask": rnd(3, 5)}
    compiled, data = described(Nested(), args, kwargs, dynamic_shapes=(None, {"x": [rows]}, rows))
    assert data["whole_model"] and not data["why_not"]
    (engine,) = data["engines"]
    given = {"batch['x'][0]": rnd(6, 4), "mask": rnd(6, 5)}
    results = evaluator_of(compiled, engine)([given[b["model_input"]] for b in engine["inputs"]])
    found = {path: x for b, x in zip(engine["outputs"], results) for path in b["model_outputs"]}
    eager = Nested()(None, {"x": [given["batch['x'][0]"]]}, mask=given["mask"])
    late = eager["both"][0]
    torch.testing.assert_close(
        found, {"output['sum']": eager["sum"], "output['both'][0]": late, "output['both'][1]": late}
    )
    mask = next(b for b in engine["inputs"] if b["model_input"] == "mask")
    assert (mask["dtype"], mask["profiles"]) == (
        "float32",
        [{"least": [1, 5], "optimal": [3, 5], "most": [8, 5]}],
    )


@pytest.mark.parametrize(
    ("model", "args", "settings", "why"),
    [
        (Fn(lambda x: x.sin().tanh().cos()), (rnd(3),), {}, "2 engine(s) and 1 PyTorch segment(s)"),
        (Fn(lambda x: (x.sin(), x)), (rnd(3),), {}, "output[1] doesn't come from the engine"),
        (Fn(torch.sin), (rnd(3).double(),), {"truncate_double": True}, "the model has float64"),
        (Cached(), (rnd(2, 3, 4, 4), torch.arange(4)), {}, "the model's buffer cache"),
        (Given(), (rnd(2, 16, 4), rnd(2, 3, 4), torch.arange(3)), {}, "must be given the memory of input"),
        (
            Fn(lambda x: (x.sin(), x.sum(0))),
            (rnd(3, 2),),
            {"dynamic_shapes": ({0: Dim("n", min=0, max=4)},)},
            "one element too many",
        ),
    ],
)
def test_an_engine_that_is_not_the_whole_model(described, model, args, settings, why):
    compiled, data = described(model, args, **settings)
    assert not data["whole_model"] and why in " ".join(data["why_not"])
    evaluator_of(compiled, data["engines"][0])


def test_engines_in_branches_are_listed(described):
    compiled, data = described(flow.Branches(torch.tanh), flow.EITHER_WAY[0])
    assert [engine["file"] for engine in data["engines"]] == [f"{name}.engine" for name in compiled.engines]
    assert not data["whole_model"] and any("." in name for name in compiled.engines)
