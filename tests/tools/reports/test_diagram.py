import json
import random
import shutil
import subprocess
from xml.etree import ElementTree

import networkx
import pytest

from tests.tools.plans import NASTY, layered, nasty_plan, partitioned, plan_of, random_graph
from trtsplit.tools import wording
from trtsplit.tools.reports import diagram, overview

SVG = "{http://www.w3.org/2000/svg}"
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")


def work(plan):
    return [overview.work_of(plan, segment) for segment in plan.segments]


def texts(svg):
    return [element.text or "" for element in ElementTree.fromstring(svg.encode()).iter(f"{SVG}text")]


def dot(text, kind):
    done = subprocess.run(["dot", f"-T{kind}"], input=text.encode(), capture_output=True, check=True)
    assert not done.stderr
    return done.stdout.decode()


def test_repeated_layers_fold():
    plan = layered(33)
    assert overview.fold(work(plan)) == [(0, 1, 1), (1, 2, 32), (65, 1, 1), (66, 1, 1)]
    assert texts(plan.to_svg()).count("× 32") == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_fold_covers_each_segment_once_and_joins_only_like_ones(seed):
    rng = random.Random(seed)
    layers = [rng.choice(["relu erfinv", "relu relu erfinv", "tanh digamma"]) for _ in range(6)]
    found = work(plan_of(" ".join(layer for layer in layers for _ in range(rng.randint(1, 4)))))
    rows = diagram.rows_of(found)
    assert sorted(i for row in rows for i in row.members) == list(range(len(found)))
    assert all(len({tuple(node.op for node in found[i].nodes) for i in row.members}) == 1 for row in rows)


def test_segments_past_the_last_row_share_one_box(monkeypatch):
    monkeypatch.setattr(diagram, "MAX_ROWS", 2)
    assert "3 more segments with no room here" in texts(plan_of("relu erfinv tanh digamma neg").to_svg())


def test_boxes_are_sized_by_compute():
    root = ElementTree.fromstring(plan_of("relu erfinv relu relu relu relu").to_svg())
    small, large = (float(r.get("width")) for r in root.iter(f"{SVG}rect") if r.get("class") == "engine")
    assert small < large


@pytest.mark.parametrize("seed", range(5))
def test_networkx_edges_carry_what_each_segment_reads(seed):
    plan = partitioned(random_graph(seed))
    graph = plan.to_networkx()
    assert list(graph) == [s.name for s in plan.segments] and networkx.is_directed_acyclic_graph(graph)
    for segment in plan.segments:
        read = sum(plan.node(name).nbytes for name in segment.inputs if name != "x")
        assert graph.in_degree(segment.name, weight="bytes") == read
        assert graph.nodes[segment.name]["engine"] == segment.engine


@pytest.mark.parametrize("name", NASTY, ids=ascii)
def test_names_stay_text_in_svg(name):
    svg = nasty_plan(name).to_svg()
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(svg.encode()).iter()}
    assert tags == {"svg", "rect", "text", "path", "title", "g"}
    assert any(text.startswith(wording.clean(name)[:30]) for text in texts(svg))


@needs_dot
@pytest.mark.parametrize("name", NASTY, ids=ascii)
def test_names_stay_text_in_dot(name):
    plan = nasty_plan(name)
    drawn = {node["name"] for node in json.loads(dot(plan.to_dot(), "json"))["objects"]}
    assert drawn == {"inputs", "outputs", *(segment.name for segment in plan.segments)}
    assert wording.clean(name) in texts(dot(plan.to_dot(), "svg"))


def test_a_graph_with_no_op_still_draws():
    plan = plan_of("")
    assert "Outputs" in texts(plan.to_svg()) and "inputs -> outputs" in plan.to_dot()
    assert not plan.to_networkx() and "computes nothing" in plan.to_html()


def test_shares_and_sizes_never_round_to_a_wrong_claim():
    assert [wording.share(x) for x in (0, 1e-5, 0.5, 0.99999, 1)] == [
        "0%",
        "<0.1%",
        "50.0%",
        ">99.9%",
        "100%",
    ]
    assert [wording.size(n) for n in (0, 999, 1000, 999_990)] == ["0 B", "999 B", "1.0 kB", "1.0 MB"]
    assert wording.module_patterns(["a.0.fc1", "a.1.fc1", "b"]) == ["a.*.fc1", "b"]
