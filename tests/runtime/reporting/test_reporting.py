import torch

LAYERS = """
import torch

class Half(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos() / 2

class Block(nn.Linear):
    def forward(self, x):
        return Half.apply(super().forward(x))

torch.manual_seed(0)
model = nn.Sequential(*(Block(4, 4) for _ in range(3)))
for _ in range(2):
    model(torch.randn(2, 4)).sum().backward()
"""


def test_one_cause_is_one_finding_with_its_context(trace_source):
    (finding,) = trace_source(LAYERS).findings
    evidence = finding.evidence
    assert (evidence["occurrences"], evidence["step"], evidence["module"]) == (6, 1, "Sequential.2")
    assert (evidence["shapes"], evidence["dtype"], evidence["device"]) == (
        [[2, 4]],
        "float32",
        "cpu",
    )
    assert any(related.message.startswith("GL101") for related in finding.related)


def test_results_repeat(trace_source):
    first, second = (trace_source(LAYERS) for _ in range(2))
    assert first.summary["reasons"] == second.summary["reasons"]
    assert first.findings[0].evidence == second.findings[0].evidence


def test_order_two_checks_a_second_derivative_that_the_program_never_takes(function, trace_call):
    square = function(torch.square, lambda g, x: 2 * g * x.detach())
    assert trace_call(square, torch.randn(4)).findings == []
    assert [f.code for f in trace_call(square, torch.randn(4), order=2).findings] == ["GL511"]


def test_a_wrong_builtin_is_pytorchs_fault(trace_call):
    (finding,) = trace_call(lambda mean: torch.normal(mean, 1.0), torch.zeros(4)).findings
    assert finding.message.startswith("PyTorch's backward of `torch.normal`")
    assert torch.__version__ in finding.message
