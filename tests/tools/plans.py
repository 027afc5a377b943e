"""Small real Plans for the report tests, from graphs written as text."""

import random
from dataclasses import replace

import torch
from torch import fx

import trtsplit
from trtsplit.partitioners.placement.table import Cause
from trtsplit.partitioners.plan import Body
from trtsplit.partitioners.plan_records import Healed, InPlace, Profile, Recovered, Unchecked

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
        checked=True,
        unchecked=(Unchecked(name, name, first),),
    )


def dense_plan(layers=12):
    """Like a block of DenseNet: each layer's own cat is forced out, and a stem is too small for an engine."""
    graph, root = fx.Graph(), torch.nn.Module()

    def call(op, args, path, kind, code):
        node = graph.call_function(op, args)
        node.meta["nn_module_stack"] = {path: (path, f"nets.{kind}")}
        node.meta["stack_trace"] = f'File "dense.py", line {len(code)}, in forward\n  {code}'
        return node

    weights = []
    for number in range(1, layers + 1):
        root.register_buffer(f"layer{number}_conv_weight", torch.ones(4, 8))
        weights.append(graph.get_attr(f"layer{number}_conv_weight"))
    x = call(aten.tanh.default, (graph.placeholder("x"),), "features.stem", "Tanh", "x = self.stem(x)")
    for number, weight in enumerate(weights, 1):
        layer, line = f"features.block.layer{number}", "x = self.conv1(self.act(x))"
        x = call(aten.cat.default, ([x],), layer, "DenseLayer", "x = torch.cat(features)")
        x = call(aten.relu.default, (x,), f"{layer}.act", "ReLU", line)
        x = call(aten.mul.Tensor, (x, weight), f"{layer}.conv1", "Scale", line)
    graph.output(x)
    for node in graph.nodes:
        node.meta["val"] = torch.empty(4, 8)
    return partitioned(fx.GraphModule(root, graph), torch_executed_ops=["aten.cat"], min_block_size=2)


def changed(plan, name, **fields):
    """``plan`` with other fields for one node."""
    return replace(plan, nodes=tuple(n._replace(**fields) if n.name == name else n for n in plan.nodes))


def caused(plan, name, *cause, **fields):
    return changed(plan, name, reason=Cause(*cause), causes=(Cause(*cause),), **fields)


def noted_plan():
    """Has a wrong conversion, an unchecked call, a write in place and two profiles."""
    plan, wrong = plan_of("relu tanh erfinv neg"), "gave 0.5 where eager gives 0.477"
    return replace(
        caused(plan, "erfinv_default", "values_failed", "aten.erfinv.default", f"its converter {wrong}"),
        recovered=(Recovered("values", "aten.erfinv.default", wrong, "pytorch", ("erfinv_default",)),),
        checked=True,
        unchecked=(Unchecked("aten.tanh.default", "it uses a plugin", ("tanh_default",)),),
        in_place=(InPlace("neg_default", "x", 128),),
        profiles=(
            Profile("_run_on_acc_0", 0, "x", (1, 8), (1, 8), (1, 8)),
            Profile("_run_on_acc_0", 1, "x", (2, 8), (4, 8), (64, 8)),
        ),
    )


def branching_plan():
    """A cond in PyTorch: its true branch has a fallback between two engines, and its false branch is one engine."""
    outer = plan_of("relu sinc neg")
    outer = caused(
        outer, "sinc_default", "higher_order", "cond", "its true branch has erfinv", op="higher_order.cond"
    )
    branches = {"true": plan_of("tanh erfinv exp"), "false": plan_of("abs")}
    return replace(outer, bodies=tuple(Body("sinc_default", *branch) for branch in branches.items()))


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
