import collections
import pickle

import pytest
import torch
from torch import nn

import gradlint


def test_the_graph_has_every_node_and_edge_and_stays_out_of_the_json(device):
    model, sizes = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device), []
    with gradlint.trace() as report:
        for _ in range(3):
            model(torch.randn(2, 3, device=device)).sum().backward()
            sizes.append(torch.cat([each.grad.flatten() for each in model.parameters()]).norm())
    (graph,) = report.graphs
    assert [place[0] for place in graph.places] == ["", "Sequential.1", "Sequential.0"]
    assert graph.edges == {(0, 1), (1, 2)}
    assert sum(graph.verdicts.values()) == report.summary["nodes"] == 4
    first = {layer: (each.start.size, each.elements) for layer, each in graph.sizes.items()}
    assert first == {"Sequential.0": (pytest.approx(sizes[0].item() / 12**0.5), 12)}
    assert "Sequential" not in str(report.to_dict())
    assert b"torch._" not in pickle.dumps(graph)


def test_a_gradient_penalty_adds_up():
    model, x = nn.Linear(3, 1), torch.randn(2, 3, requires_grad=True)
    with gradlint.trace() as report:
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
    (graph,) = report.graphs
    totals = collections.Counter()
    for (_, status), nodes in graph.verdicts.items():
        totals[status] += nodes
    assert totals == {status: report.summary[status] for status in totals}
    assert totals.total() == report.summary["nodes"]
    assert "Tensor.tanh (second derivative)" in [place[1] for place in graph.places]
    assert graph.sizes["Linear"].samples == 1
