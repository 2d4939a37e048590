"""Compiled and transformed code gets the findings of eager code, and keeps its own results."""

import linecache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint


class Sine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, gain):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.gain = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return ctx.gain * grad * ctx.saved_tensors[0].cos(), None


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.stem, self.branch, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body
        self.norm = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3))

    def forward(self, x):
        return self.body(self, self.norm(self.stem(x))).square().mean()


def healthy(net, x):
    return Sine.apply(net.branch(x), 1.0) + (x.round() - x).detach()


def checkpointed(net, x):
    return checkpoint(net.branch, x, use_reentrant=False)


def checkpointed_dropout(net, x):
    return checkpoint(lambda y: net.norm[1](net.branch(y)), x, use_reentrant=False)


def makes_a_layer(net, x):
    return nn.PReLU()(net.branch(x))


def detached(net, x):
    return x + net.branch(x).detach()


def detached_after_a_break(net, x):
    y = net.branch(x)
    torch._dynamo.graph_break()
    return x + y.detach()


@torch.compiler.disable
def through_numpy(y):
    return torch.from_numpy(y.detach().numpy())


def cut_in_excluded_code(net, x):
    return x + through_numpy(net.branch(x))


def through_a_number(net, x):
    gain = net.branch(x).mean().item()
    return x * gain


def detached_in_a_loop_that_breaks(net, x):
    for _ in range(2):
        x = x + net.branch(x).detach()
        print(end="")
    return x


def without_grad(net, x):
    with torch.no_grad():
        y = net.branch(x)
    return x + y


def nan_in_backward(net, x):
    y = net.branch(x)
    root = y.sqrt()
    return torch.where(y > 0, root, x)


def nan_in_forward(net, x):
    y = net.branch(x).log()
    return y.tanh() * x


def wrong_function(net, x):
    return Sine.apply(net.branch(x), 1.5)


def compiled(net):
    torch.compiler.reset()
    return torch.compile(net, backend="aot_eager")


def train(body, wrap):
    torch.manual_seed(0)
    net = Net(body)
    optimiser, run = torch.optim.SGD(net.parameters(), 0.1), wrap(net)
    run(torch.randn(6, 4)).backward()
    optimiser.step()
    return [*net.state_dict().values(), torch.get_rng_state()]


def findings(body, wrap):
    with gradlint.trace() as report:
        train(body, wrap)
    return [(f.code, f.line, f.subject, f.evidence.get("module")) for f in report.findings]


@pytest.mark.parametrize(
    "body",
    [
        detached,
        detached_after_a_break,
        cut_in_excluded_code,
        through_a_number,
        detached_in_a_loop_that_breaks,
        without_grad,
        nan_in_backward,
        nan_in_forward,
        wrong_function,
    ],
)
def test_compiled_code_gets_the_eager_findings(body):
    eager = findings(body, lambda net: net)
    assert eager
    assert findings(body, compiled) == eager


@pytest.mark.parametrize(
    ("body", "wrap"),
    [
        (healthy, compiled),
        (checkpointed, compiled),
        (checkpointed_dropout, compiled),
        (makes_a_layer, compiled),
        (healthy, lambda net: lambda x: checkpoint(compiled(net), x, use_reentrant=False)),
    ],
)
def test_the_results_stay_those_of_the_compiled_code(body, wrap):
    with gradlint.trace() as report:
        traced = train(body, wrap)
    assert all(map(torch.equal, traced, train(body, wrap)))
    assert (report.findings, report.summary["reasons"]) == ([], [])
    assert report.summary["verified"] > 8


@pytest.mark.parametrize(("gain", "codes"), [(1.0, []), (1.02, ["GL525"])])
def test_a_compilers_fault_beside_dropout_and_a_stop_gradient(gain, codes):
    def backend(graph, inputs):
        def run(*args):
            return [y.detach() + gain * (y - y.detach()) for y in graph(*args)]

        return run

    torch.compiler.reset()
    with gradlint.trace() as report:
        train(healthy, lambda net: torch.compile(net, backend=backend))
    assert [each.code for each in report.findings] == codes


def test_a_graph_that_writes_to_a_weight_does_so_once():
    def clamped(net, x):
        with torch.no_grad():
            net.branch.weight.mul_(0.5)
        return net.branch(x)

    with gradlint.trace():
        traced = train(clamped, compiled)
    assert all(map(torch.equal, traced, train(clamped, compiled)))


def test_an_output_that_no_loss_uses():
    net = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    net.forward = lambda x: [head(x) for head in net]
    with gradlint.trace() as report:
        compiled(net)(torch.randn(6, 4))[0].sum().backward()
    assert [(f.code, f.subject) for f in report.findings] == [("GL520", "1.weight")]


def test_compiled_factors_that_are_both_zero():
    with gradlint.trace() as report:
        net = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False))
        optimiser, run = torch.optim.SGD(map(nn.init.zeros_, net.parameters()), 0.1), compiled(net)
        for _ in range(5):
            optimiser.zero_grad()
            (run(torch.randn(6, 4)) - 1).square().mean().backward()
            optimiser.step()
    assert [each.code for each in report.findings] == ["GL606"]


def test_the_compiler_is_not_blamed_for_a_wrong_eager_backward():
    def decomposing(graph, inputs):
        return lambda x: (x.sin(),)

    torch.compiler.reset()
    run = torch.compile(lambda x: Sine.apply(x, 1.5), backend=decomposing)
    with gradlint.trace() as report:
        run(torch.randn(6, requires_grad=True)).sum().backward()
    assert [each.code for each in report.findings] == ["GL501"]


def test_an_ensemble_trains_stacked_copies():
    with gradlint.trace() as report:
        members = [nn.Linear(4, 4) for _ in range(2)]
        weights, _ = torch.func.stack_module_state(members)
        run = torch.vmap(lambda w, x: torch.func.functional_call(members[0], w, x), (0, None))
        run(weights, torch.randn(6, 4)).square().mean().backward()
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_a_jacobian_of_a_model_in_a_loss():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    with gradlint.trace() as report:
        x = torch.randn(3, 4)
        (torch.vmap(torch.func.jacrev(net))(x).square().sum() + net(x).sum()).backward()
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_an_inner_step_on_weights_that_a_transform_finds_by_itself():
    weight = nn.Parameter(torch.randn(4))

    def task(x):
        slope = torch.func.grad(lambda w: (w["a"] * x).sin().sum())({"a": weight})
        return ((weight - slope["a"]) * x).square().sum()

    with gradlint.trace() as report:
        torch.vmap(task)(torch.randn(3, 4)).sum().backward()
    assert (report.findings, report.summary["reasons"]) == ([], [])


def test_only_finds_a_function_in_a_graph_that_has_no_twin():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            return x * layer.in_features

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    with gradlint.trace(only=["custom"]) as report:
        train(lambda net, x: Scaled.apply(net.branch(x), net.branch), compiled)
    assert [each.code for each in report.findings] == ["GL501"]


def test_a_twin_takes_nothing_from_an_iterator():
    gains = iter([1.0, 2.0, 3.0])
    with gradlint.trace():
        gradient = torch.func.grad(lambda x: x * next(gains))(torch.ones(()))
    assert (gradient, list(gains)) == (1.0, [2.0, 3.0])


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "per sample": lambda f, x: torch.vmap(torch.func.grad(f))(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](torch.ones(())),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("gain", "codes"), [(1.0, []), (1.5, ["GL501"])])
def test_a_transform_with_no_backward_is_checked(name, gain, codes):
    calls = []

    def loss(x):
        calls.append(x.shape)
        return Sine.apply(x, gain).square().sum()

    with gradlint.trace() as report:
        TRANSFORMS[name](loss, torch.randn(3, 4))
    assert [each.code for each in report.findings] == codes
    assert (report.summary["steps"], len(calls), report.summary["verified"] >= 2) == (1, 1, True)


def test_a_nan_inside_a_transform_is_placed():
    def loss(x):
        norms = x.square().sum(-1).sqrt()
        return norms.mean()

    with gradlint.trace() as report:
        torch.func.grad(loss)(torch.zeros(3, 4))
    (finding,) = report.findings
    assert finding.code == "GL517"
    assert "sqrt" in linecache.getline(__file__, finding.line)


@pytest.mark.parametrize(("gain", "codes"), [(1.0, []), (1.5, ["GL511"])])
def test_the_third_derivative(gain, codes):
    def function(forward, slope):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return forward(x)

            @staticmethod
            def backward(ctx, grad):
                return grad * slope(*ctx.saved_tensors)

        return Function.apply

    second = function(lambda x: -x.sin(), lambda x: -gain * x.cos())
    sine = function(torch.sin, function(torch.cos, second))
    with gradlint.trace() as report:
        x = torch.randn(5, requires_grad=True)
        y = sine(x).tanh()
        for _ in range(2):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        y.sum().backward()
    assert [each.code for each in report.findings] == codes
    assert all("third derivative" in each.message for each in report.findings)
    assert report.summary["reasons"] == []


def test_a_function_that_is_applied_between_compiled_graphs():
    class Breaks(Sine):
        @staticmethod
        def forward(x, gain):
            torch._dynamo.graph_break()
            return x.sin()

    found = findings(lambda net, x: Breaks.apply(net.branch(x), 1.5), compiled)
    assert [code for code, *_ in found] == ["GL501"]


def test_autocast_is_left_when_a_twin_stops_inside_it():
    table = nn.Embedding(5, 4, max_norm=0.5)

    def body(net, x):
        with torch.autocast("cpu"):
            return net.branch(x + table(torch.arange(6) % 5)).float()

    with gradlint.trace() as report:
        traced = train(body, compiled)
        assert not torch.is_autocast_enabled("cpu")
    assert report.findings == []
    assert all(map(torch.equal, traced, train(body, compiled)))
