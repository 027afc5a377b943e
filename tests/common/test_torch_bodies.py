"""Fails when the private parts of torch that trace bodies and recurrent layers change."""

import torch
from torch import fx, nn

from trtsplit.common import torch_bodies


def test_a_retargeted_node_is_found_by_its_new_function():
    graph = fx.symbolic_trace(lambda x: torch.sin(x)).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.sin)
    torch_bodies.retarget(node, torch.cos)
    assert graph.find_nodes(op="call_function", target=torch.cos) == [node]
    assert not graph.find_nodes(op="call_function", target=torch.sin)


def test_recurrent_modules_call_what_they_are_given_and_cells_still_work():
    x = torch.ones(2, 1, 3)
    with torch_bodies.recurrent_modules_calling({"gru": lambda x, state, *_: (x, state)}):
        assert nn.GRU(3, 4)(x)[0] is x
        assert nn.LSTMCell(3, 4)(x[0])[0].shape == (1, 4)
    assert nn.GRU(3, 4)(x)[0].shape == (2, 1, 4)


def test_a_body_keeps_its_modules_and_lines():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU()

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.act(x), torch.sin, (x,))

    model = Model()
    with torch_bodies.traced_with_sources(model):
        program = torch.export.export(model, (torch.ones(2),))
    (relu,) = (node for node in program.graph_module.true_graph_0.graph.nodes if node.op == "call_function")
    assert list(relu.meta["nn_module_stack"].values()) == [("act", "torch.nn.modules.activation.ReLU")]
    assert "self.act(x)" in relu.meta["stack_trace"]
