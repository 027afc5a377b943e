import dataclasses
import json
from pathlib import Path

import pytest

from tests.tools.plans import plan_of
from trtsplit import Plan, PlanError
from trtsplit.partitioners.placement.place import place
from trtsplit.partitioners.plan import blocks_of, options_of, table_of

FIXTURE = Path(__file__).parent.parent / "fixtures" / "plan-v1.json"


def test_version_1_opens_whole():
    plan = Plan.load(FIXTURE)
    stored, written = json.loads(FIXTURE.read_text()), json.loads(plan.to_json())
    assert {key: written[key] for key in stored} == stored | {"version": 2}
    assert plan.edition == 1 and not plan.checked
    assert [segment.engine for segment in plan.segments] == [True, False, True, False]
    assert plan.node("tanh").reason.kind == "forced_op" and plan.node("tanh").shape[1] == 4
    assert place(table_of(plan), options_of(plan)).blocks == blocks_of(plan)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.segments = ()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_copy_reads_the_same(encoding):
    text = json.dumps(json.loads(FIXTURE.read_text()), indent=4, sort_keys=True).replace("\n", "\r\n")
    assert Plan.from_json(text.encode(encoding)) == Plan.load(FIXTURE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "newer"),
        (lambda d: d.pop("format"), "trtsplit-plan"),
        (lambda d: d.pop("segments"), "lacks the key 'segments'"),
        (lambda d: d["nodes"][1].update(nbytes="big"), r"nodes\[1\].nbytes must be a whole number"),
        (lambda d: d["nodes"][-1].update(inputs=["ghost"]), "ghost"),
        (lambda d: d["segments"][0]["nodes"].pop(), "in no segment"),
        (lambda d: d["segments"][0]["inputs"].pop(), "don't match its nodes"),
        (lambda d: d["settings"].update(speed=1), "unknown key 'speed'"),
    ],
)
def test_a_malformed_plan_is_refused_with_the_cause(change, message):
    data = json.loads(FIXTURE.read_text())
    change(data)
    with pytest.raises(PlanError, match=message):
        Plan.from_json(json.dumps(data))


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000, b"\xff\xfe\xfd", '{"a": 1, "a": 2}'], ids=range(5))
def test_text_that_is_no_plan(text):
    with pytest.raises(PlanError, match=r"not JSON|repeats the key"):
        Plan.from_json(text)


def test_an_unknown_kind_of_cause_is_refused():
    text = plan_of("relu erfinv").to_json().replace('"predicate"', '"whim"')
    with pytest.raises(PlanError, match=r'nodes\[2\]\.reason\.kind has the unknown value "whim"'):
        Plan.from_json(text)
