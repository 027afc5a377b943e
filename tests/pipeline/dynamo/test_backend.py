"""torch.compile with our backend. Each compiled graph runs through its networks, or on a GPU its engines."""

import copy

import pytest
import torch
from torch import nn

import trtsplit
from tests.cases import Fn, rnd
from tests.models import Counter, Stack
from tests.networks import through_engines, through_networks
from tests.support import assert_matches, assert_same
from trtsplit.pipeline.dynamo import backend

X = (rnd(4, 4),)
CLOSE = {"atol": 1e-2, "rtol": 1e-2}


@pytest.fixture(params=["networks", pytest.param("engines", marks=pytest.mark.gpu)])
def made(monkeypatch, request):
    """The compiled models so far. A call of one fails unless its networks, or its engines, have run."""
    models, compile_for = [], backend.compile_for
    through = through_networks if request.param == "networks" else through_engines

    def record(*args):
        models.append(compiled := compile_for(*args))
        if compiled.engines:
            compiled.forward = through(compiled).forward
        return compiled

    monkeypatch.setattr(backend, "compile_for", record)
    torch._dynamo.reset()
    return models


def compiled(model, dynamic=None, **options):
    return torch.compile(
        model, backend=backend.backend, dynamic=dynamic, options={"min_block_size": 1, **options}
    )


def test_by_name_with_weights_in_the_engines_and_the_cache(made, tmp_path):
    model, options = Stack(1), {"cache_dir": tmp_path, "min_block_size": 1}
    assert_matches(torch.compile(model, backend="trtsplit", options=options), model, X, **CLOSE)
    torch._dynamo.reset()
    assert_matches(trtsplit.compile(model, ir="torch_compile", inputs=X, **options), model, X, **CLOSE)
    assert [(m.stats["built"], m.stats["cached"]) for m in made] == [(1, 0), (0, 1)]
    assert made[0].plan.checked and len(made[0].plan.engines[0].inputs) == 1


def test_graph_breaks_and_healing(made):
    def f(x):
        y = torch.linalg.cross(x[:, :3], x[:, 1:]).sin()
        return y.cos() if y.sum() > 0 else y.exp()

    run = compiled(Fn(f))
    for x in (X[0], X[0].flip(1)):
        assert_matches(run, Fn(f), (x,), **CLOSE)
    assert len(made) >= 2 and all(len(m.engines) == 1 for m in made)


def test_dynamic_sizes_share_an_engine_until_they_outgrow_it(made):
    model = Fn(lambda x: x.sin().view(x.size(0) * 2, -1) * x.size(0))
    run = compiled(model, dynamic=True)
    for rows, count in ((5, 1), (9, 1), (64, 1), (200, 2), (3, 2)):
        assert_matches(run, model, (rnd(rows, 4),), **CLOSE)
        assert len(made) == count


def test_python_numbers_are_never_stale(made):
    run = compiled(lambda x, scale, shift: nn.functional.leaky_relu(x, scale) + shift, dynamic=True)
    for scale, shift in ((0.5, 3), (0.25, 7), (0.25, -2), (0.5, 9000)):
        assert_same(run(X[0], scale, shift), nn.functional.leaky_relu(X[0], scale) + shift, **CLOSE)


def test_each_module_has_its_own_weights_and_changes_are_seen(made):
    models = [Stack(1), Stack(1)]
    runs = list(map(compiled, models))
    for _ in range(6):
        for model, run in zip(models, runs):
            assert_matches(run, model, X, **CLOSE)
        with torch.no_grad():
            models[0].layers[0].up.weight.add_(0.5)
    assert len(made) <= backend.MAX_CHANGES + 3


def test_writes_reach_the_model_s_buffers_and_the_caller_s_tensors(made):
    model = Counter()
    eager, run = copy.deepcopy(model), compiled(model)
    for _ in range(3):
        assert_matches(run, eager, X, **CLOSE)
    assert_same(dict(model.state_dict()), dict(eager.state_dict()))
    writes = Fn(lambda x: x[0].add_(1).sin())
    assert_matches(compiled(writes), writes, X, **CLOSE)
    assert made[-1].engines and made[-2].engines and not made[-2]._parts.state


def test_views_stay_views_across_a_graph_break(made):
    def f(x):
        y = x.sin()
        row, (low, _), flat = x[0], y.chunk(2), y.view(-1)
        torch._dynamo.graph_break()
        row.add_(1)
        flat.mul_(2)
        return y + 0, low + 0

    assert_matches(compiled(Fn(f)), Fn(f), X, **CLOSE)
    assert made[0].engines


def test_a_view_of_a_transposed_result_stays_a_view(made):
    def f(x):
        y = x.t().sin()
        flat = y.t().view(-1)
        torch._dynamo.graph_break()
        flat[:2].zero_()
        return y + 0

    assert_matches(compiled(Fn(f)), Fn(f), X, **CLOSE)
    assert made[0].engines


def test_autocast_and_grad_mode_carry_over(made):
    model = Stack(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(compiled(model), model, X, atol=0.1, rtol=0.1)
    with torch.enable_grad():
        compiled(lambda x: (torch.set_grad_enabled(False), x.sin())[1])(*X)
        assert not torch.is_grad_enabled()


def test_bad_options_are_named(made):
    with pytest.raises(Exception, match="Did you mean 'max_engines'"):
        compiled(Stack(1), max_engine=1)(*X)


@pytest.mark.slow
def test_faster_rcnn(made):
    from torchvision.models import detection

    torch.manual_seed(0)
    sizes = {"min_size": 96, "max_size": 128, "box_score_thresh": 0.0, "rpn_post_nms_top_n_test": 20}
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, **sizes
    ).eval()
    for module in model.modules():  # or the features vanish, and every score ties
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    assert_matches(compiled(model, min_block_size=5), model, ([torch.rand(3, 96, 96)],), atol=0.05, rtol=1e-2)
    print(f"{len(made)} graphs, {sum(len(m.engines) for m in made)} engines")
    assert max(node.flops for m in made for node in m.plan.nodes if node.reason is None) > 1e6
