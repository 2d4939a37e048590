"""What was not checked must never count as a pass."""

import threading

import pytest
import torch

import gradlint
from gradlint.runtime.record.call import CallKind
from gradlint.runtime.verify.cap import CallCap
from gradlint.runtime.verify.verifier import Verifier

ROUND = """
import torch

class Round(torch.autograd.Function):{comment}
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad

{call}(torch.randn(12, requires_grad=True) * 3).sum().backward()
"""


def test_a_check_that_crashes_gives_exit_status_2(run_trace):
    source = """
        import torch
        from gradlint.runtime.verify.verifier import Verifier
        Verifier.verify = lambda *args, **kwargs: 1 / 0
    """
    script = ROUND.format(comment="", call="Round.apply")
    run = run_trace(source.replace("        ", "") + script, env={"GRADLINT_DEBUG": ""})
    assert run.status == 2
    assert "ZeroDivisionError" in run.stderr


def test_a_check_that_crashes_fails_a_block(monkeypatch, function, trace_call):
    monkeypatch.delenv("GRADLINT_DEBUG")
    monkeypatch.setattr(Verifier, "verify", lambda *args, **kwargs: 1 / 0)
    report = trace_call(function(torch.sin, lambda g, x: g * x.cos()), torch.randn(3))
    with pytest.raises(gradlint.GradientError, match="ZeroDivisionError"):
        report.raise_for_findings()


class Doubled(torch.autograd.Function):
    step = 0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 4 * grad * ctx.saved_tensors[0]


def test_a_twin_that_is_refused_vouches_for_nothing(monkeypatch):
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait(), daemon=True)
    compiled = torch.compile(lambda x: Doubled.apply(x).sin(), backend="aot_eager")
    with gradlint.trace() as report:
        thread.start()
        loss = compiled(torch.randn(5, requires_grad=True)).sum()
        monkeypatch.setattr(Doubled, "step", 1)
        loss.backward()
        done.set()
    assert report.failing() or report.summary["undecided_functions"]


class TestRequireVerified:
    @pytest.mark.parametrize(
        "call", ["Round.apply", "torch.compile(lambda x: Round.apply(x), backend='aot_eager')"]
    )
    def test_an_undeclared_surrogate_is_rejected(self, trace_source, call):
        report = trace_source(ROUND.format(comment="", call=call))
        report.raise_for_findings()
        with pytest.raises(gradlint.GradientError, match="undeclared surrogate"):
            report.raise_for_findings(require_verified=True)

    def test_a_declared_one_is_accepted(self, trace_source):
        source = ROUND.format(comment="  # gradlint: surrogate", call="Round.apply")
        assert trace_source(source, require_verified=True).summary["surrogate"] == 1

    def test_the_exit_status_is_3(self, run_trace):
        run = run_trace(ROUND.format(comment="", call="Round.apply"), "--require-verified")
        assert run.status == 3
        assert list(run.summary["undeclared_surrogates"]) == ["train.Round"]


class Mixing(torch.nn.Module):
    def __init__(self, step, dim):
        super().__init__()
        self.linear, self.step, self.dim = torch.nn.Linear(4, 4), step, dim

    def forward(self, x):
        hidden = self.linear(x)
        return hidden + self.step(hidden.mean(self.dim, keepdim=True))


STEPS = {
    "sign": torch.sign,
    "sgn": torch.sgn,
    "fix": torch.fix,
    "special.round": torch.special.round,
    "in place": lambda x: (x.sgn_(), x)[1],
    "floor division": lambda x: x // 0.1,
    "rounding_mode": lambda x: torch.divide(x, 0.1, rounding_mode="trunc"),
    "heaviside": lambda x: torch.heaviside(x, torch.zeros(())),
    "keyword": lambda x: torch.ceil(input=x),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(("dim", "status"), [(0, "failed"), (1, "held")])
def test_a_leak_is_followed_through_any_step_function(step, dim, status):
    with gradlint.trace(expect_independent=0) as report:
        Mixing(step, dim)(torch.randn(6, 4))
    assert [each["status"] for each in report.summary["expectations"]] == [status]


def test_an_expectation_is_not_met_by_the_eager_part_of_a_compiled_program(run_trace):
    source = """
        import torch
        body, head = torch.nn.Conv1d(6, 6, 3, padding=1), torch.nn.ReLU()
        compiled = torch.compile(lambda x: body(x), backend="aot_eager")
        head(compiled(torch.randn(2, 6, 9))).sum().backward()
    """
    run = run_trace(source, "--expect-causal", "2")
    assert run.status == 3
    assert "was not checked" in run.summary["incomplete"]


class TestCap:
    def taken(self, cap, options):
        return [cap.take("F", CallKind((size,), options)) for size in range(20)].count(True)

    def test_a_new_value_of_an_option_is_a_new_case(self):
        cap = CallCap(8)
        settings = [("sum", 0.5), ("mean", 0.5), ("mean", 0.25), ("sum", 0.25)]
        assert [self.taken(cap, options) for options in settings] == [8, 2, 2, 0]

    def test_a_scheduled_number_does_not_lift_it(self):
        cap = CallCap(8)
        assert sum(cap.take("F", CallKind((), (step / 100,))) for step in range(100)) == 16

    def test_a_costly_function_still_gets_one_call_for_each_case(self):
        cap = CallCap(8, most_work=10)
        cap.take("F", CallKind((), ("sum",)))
        cap.charge("F", 11)
        assert [self.taken(cap, (value,)) for value in ("sum", "mean")] == [0, 1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("y = (x * x).sum().sqrt() * 0", "NaN is born in the backward of `Tensor.sqrt`"),
        ("y = (x * x).sqrt().sum()", "Inf is born in the backward of `Tensor.sqrt`"),
        ("y = (x - 1).log().sum()", "`Tensor.log` computes NaN in forward"),
    ],
)
def test_anomaly_mode_does_not_hide_where_a_nan_is_born(trace_source, line, words):
    source = f"""
        x = torch.zeros(3, requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            {line}
            y.square().add(y).backward()
    """
    (finding,) = trace_source(source, raises=RuntimeError).failing()
    assert finding.line == 4
    assert words in finding.message


class Graph:
    """Stands for `torch.cuda.CUDAGraph`: it doubles a static buffer."""

    def __init__(self):
        self.buffer = torch.zeros(3)

    def replay(self):
        LAUNCHES.append(self)
        self.buffer.mul_(2)


LAUNCHES = []


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_function_that_launches_a_cuda_graph_is_skipped(monkeypatch, function, trace_call, phase):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    graph = Graph()
    LAUNCHES.clear()

    def launch(value, *_):
        graph.buffer.copy_(value)
        graph.replay()
        return graph.buffer.clone()

    def plain(value, *_):
        return 2 * value

    apply = function(launch, plain) if phase == "forward" else function(plain, launch)
    report = trace_call(apply, torch.randn(3))
    assert (len(LAUNCHES), report.findings) == (1, [])
    (reason,) = report.summary["undecided_functions"].values()
    assert "CUDA graph" in reason
