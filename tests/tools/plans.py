"""Small real Plans for the report tests, from graphs written as text."""

import random

import torch
from torch import fx

import trtsplit

aten = torch.ops.aten
REFUSED = ("erfinv", "digamma", "lgamma", "i0", "sinc")
NASTY = [
    "</script><script>window.hacked=1</script>",
    '"><img src=x onerror="window.hacked=1">',
    'a"];evil[label="b\\',
    "&lt;b&gt; \\N $script {x} '",
    "модуль_模块_وحدة_🙂",
    "bell\x07\x1b[31m\u202e\ud800\nend",
]


def graph_of(*branches, module="layers.{layer}.{op}", source="model.py"):
    """Each branch is a chain of unary ops on the input; ``|`` starts its next layer."""
    graph = fx.Graph()
    x = graph.placeholder("x")
    x.meta["val"] = torch.empty(4, 8)
    ends = []
    for branch in branches:
        node = x
        for layer, ops in enumerate(branch.split("|")):
            for op in ops.split():
                node = graph.call_function(
                    getattr(aten, op).default, (node, node) if op == "matmul" else (node,)
                )
                path = module.replace("{layer}", str(layer)).replace("{op}", op)
                node.meta["val"] = torch.empty(4, 8)
                node.meta["nn_module_stack"] = {path: (path, f"net.{op.title()}Layer")}
                node.meta["stack_trace"] = f'File "{source}", line {10 + len(op)}, in forward\n  x = x.{op}()'
        ends.append(node)
    graph.output(tuple(ends))
    return fx.GraphModule({}, graph)


def partitioned(gm, refused=REFUSED, **settings):
    names = {f"aten.{op}.default" for op in refused}
    settings.setdefault("min_block_size", 1)
    return trtsplit.partition(gm, lambda node: str(node.target) not in names, **settings)[1]


def plan_of(*branches, **settings):
    return partitioned(graph_of(*branches), **settings)


def layered(layers=8, **settings):
    return plan_of("|".join(["relu tanh erfinv neg"] * layers), **settings)


def nasty_plan(name):
    """``name`` stands wherever a Plan holds the user's text."""
    from dataclasses import replace

    from trtsplit.partitioners.plan_records import Healed, Recovered

    plan = partitioned(graph_of("relu erfinv tanh digamma neg", module=name))

    def renamed(node):
        causes = tuple(cause._replace(kind="no_converter", subject=name, text=name) for cause in node.causes)
        texts = dict.fromkeys(("op", "dtype", "module_class", "source", "code"), name)
        return node._replace(causes=causes, reason=causes[0] if causes else None, **texts)

    first = plan.engines[0].nodes[:1]
    return replace(
        plan,
        settings=replace(plan.settings, torch_executed_modules=(name,)),
        nodes=tuple(map(renamed, plan.nodes)),
        healed=(Healed(name, name, name, first),),
        recovered=(Recovered(name, name, name, name, first),),
    )


def random_graph(seed):
    """A DAG with skips, a constant branch, and several ops that the predicate refuses."""
    rng, graph = random.Random(seed), fx.Graph()
    root = torch.nn.Module()
    root.register_buffer("weight", torch.ones(4, 8))
    nodes = [graph.get_attr("weight"), graph.placeholder("x")]
    for _ in range(rng.randint(10, 45)):
        pick = lambda: rng.choice(nodes[-4:] if rng.random() < 0.85 else nodes)  # noqa: E731
        draw = rng.random()
        if draw < 0.3:
            nodes.append(graph.call_function(aten.add.Tensor, (pick(), pick())))
        else:
            op = rng.choice(REFUSED if draw < 0.55 else ("relu", "tanh", "neg", "alias"))
            nodes.append(graph.call_function(getattr(aten, op).default, (pick(),)))
    for node in nodes:
        node.meta["val"] = torch.empty(4, rng.randint(1, 64))
    graph.output(tuple(node for node in nodes[2:] if not node.users))
    return fx.GraphModule(root, graph)
