import contextlib
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.catalog import all_rules
from gradlint.cli.trace import trace
from gradlint.config import ConfigError, settings_for
from gradlint.output.coverage import conclusion, coverage_lines
from gradlint.runtime import leaks

B, T, D = 3, 7, 8


class Net(nn.Module):
    def __init__(self, mix, first=None):
        super().__init__()
        self.first, self.mix, self.last = first or nn.Linear(D, D), mix, nn.Linear(D, 5)

    def forward(self, x):
        return self.last(self.mix(self.first(x)))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(ctx, grad):
        return grad


def run(model, x=None, loss=lambda y: y.square().mean(), **options):
    with gradlint.trace(only=["custom"], select=["GL61"], **options) as report:
        loss(model(torch.randn(B, T, D) if x is None else x)).backward()
    assert not report.summary["tracer_errors"]
    assert report.summary["steps"] == 1
    return report


def answers(report):
    return [entry["reason"] or entry["status"] for entry in report.summary["expectations"]]


def attend(x, diagonal=1):
    mask = torch.full((T, T), -torch.inf).triu(diagonal)
    return x + (x @ x.mT / D + mask).softmax(-1) @ x


def fill(x, ahead):
    out = torch.zeros(B, T, D)
    for t in range(T):
        out[:, t].copy_(x[:, min(t + ahead, T - 1)])
    return out


def assigned(target, positions, value):
    target[:, positions] = value
    return target


def by_fft(x):
    kernel = torch.fft.rfft(torch.rand(T, 1), 2 * T, dim=0)
    return torch.fft.irfft(torch.fft.rfft(x, 2 * T, dim=1) * kernel, dim=1)[:, :T]


@pytest.mark.parametrize(
    ("kind", "axis", "mix", "op"),
    [
        ("independent", 0, lambda x: x.softmax(0), "softmax"),
        ("independent", -3, lambda x: x - x.mean(0).detach(), "mean"),
        ("independent", 0, lambda x: x.reshape(T, B, D).transpose(0, 1), "(reshape|transpose)"),
        ("independent", 0, lambda x: x.roll(1, 0).tanh().softmax(0), "roll"),
        ("causal", 1, lambda x: attend(x, 2), "matmul"),
        ("causal", 1, lambda x: attend(x) / x.std(1, keepdim=True), "std"),
        ("causal", 1, lambda x: fill(x, 1), ""),
        ("causal", 1, lambda x: checkpoint(attend, x, 2, use_reentrant=True), "matmul"),
        ("causal", 1, lambda x: checkpoint(attend, x, 2, use_reentrant=False), "matmul"),
        ("causal", 1, lambda x: F.scaled_dot_product_attention(x, x, x), "attention"),
    ],
)
def test_a_leak_is_named_at_its_first_op(kind, axis, mix, op):
    report = run(Net(mix), **{f"expect_{kind}": axis})
    assert answers(report) == ["failed"]
    (finding,) = report.findings
    assert finding.code == {"independent": "GL610", "causal": "GL611"}[kind]
    assert re.search(op, finding.subject)
    assert finding.location.path == __file__


@pytest.mark.parametrize(
    "mix",
    [
        attend,
        by_fft,
        lambda x: fill(x, 0),
        lambda x: F.dropout(x).relu_().cumsum(1),
        lambda x: (x - x.max()).softmax(-1),
        lambda x: x + (x.round() - x).detach(),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(D), nn.Unflatten(0, (B, T))),
    ],
)
def test_near_misses_hold(mix):
    report = run(Net(mix), expect_independent=0, expect_causal=1)
    assert answers(report) == ["held", "held"]
    assert "`--expect-causal 1` held in `Net`" in coverage_lines(report.summary)


@pytest.mark.parametrize("axis", [1, -1, -2])
@pytest.mark.parametrize(("diagonal", "status"), [(1, "held"), (2, "failed")])
def test_tokens_are_followed_into_a_frozen_embedding(axis, diagonal, status):
    words = nn.Embedding(9, D).requires_grad_(False)
    model = Net(lambda x: attend(x, diagonal), lambda ids: words(ids.T).transpose(0, 1))
    assert answers(run(model, torch.randint(9, (B, T)), expect_causal=axis)) == [status]


@pytest.mark.parametrize(
    ("shift", "status"),
    [
        (lambda ids: torch.cat([torch.zeros(B, 1, dtype=torch.long), ids[:, :-1]], 1), "held"),
        (lambda ids: torch.cat([ids[:, 1:], torch.zeros(B, 1, dtype=torch.long)], 1), "failed"),
        (lambda ids: torch.cat(tensors=[ids[:, 1:], ids[:, -1:]], dim=1), "failed"),
        (lambda ids: torch.roll(input=ids, shifts=-1, dims=1), "failed"),
        (lambda ids: F.pad(ids, (1, -1)), "held"),
        (lambda ids: F.pad(ids, (-1, 1)), "failed"),
        (lambda ids: F.pad(ids, (1, 0), "replicate")[:, :-1], "held"),
        (lambda ids: F.pad(ids, (1, 0), "reflect")[:, :-1], "failed"),
        (lambda ids: F.pad(ids, (1, 0), "circular")[:, :-1], "failed"),
        (lambda ids: ids * (ids > 2), "held"),
        (lambda ids: ids.fliplr(), "failed"),
        (lambda ids: assigned(ids.new_zeros(B, T), slice(1, None), ids[:, :-1]), "held"),
        (lambda ids: assigned(ids.clone(), slice(None, -1), ids[:, 1:]), "failed"),
    ],
)
def test_tokens_are_followed_through_a_shift(shift, status):
    model = Net(attend, nn.Sequential(Apply(shift), nn.Embedding(9, D)))
    assert answers(run(model, torch.randint(9, (B, T)), expect_causal=1)) == [status]


@pytest.mark.parametrize(("axis", "status"), [(1, "held"), (0, "failed")])
def test_tokens_are_followed_into_a_bag(axis, status):
    model = Net(nn.Softmax(axis), nn.EmbeddingBag(9, D))
    assert answers(run(model, torch.randint(9, (B, T)), expect_independent=0)) == [status]


@dataclasses.dataclass
class Prediction:
    mean: torch.Tensor


@pytest.mark.parametrize("wrap", [Prediction, lambda x: torch.distributions.Normal(x, 1.0)])
@pytest.mark.parametrize(("axis", "status"), [(1, "held"), (0, "failed")])
def test_an_output_is_found_inside_an_object(wrap, axis, status):
    model = nn.Sequential(Net(nn.Softmax(axis)), Apply(wrap))
    assert answers(run(model, loss=lambda y: y.mean.sum(), expect_independent=0)) == [status]


def test_a_criterion_and_an_evaluation_are_not_asked():
    def loss(y):
        with torch.no_grad():
            nn.Softmax(0)(y)
        return nn.MSELoss()(y, torch.zeros_like(y))

    assert answers(run(Net(attend), loss=loss, expect_independent=0)) == ["held"]


def test_a_leak_that_opens_after_an_update_is_found():
    gate = nn.Parameter(torch.zeros(()))
    model = Net(lambda x: x + gate * x.flip(0))
    optimiser = torch.optim.SGD([gate], lr=1.0)
    with gradlint.trace(
        only=["custom"], select=["GL61"], expect_independent=[0, "first:0"]
    ) as report:
        for _ in range(5):
            model(torch.randn(B, T, D)).square().mean().backward()
            optimiser.step()
    assert answers(report) == ["failed", "held"]


def test_an_error_of_the_model_has_only_its_own_frames():
    with pytest.raises(ZeroDivisionError) as raised:
        run(Net(lambda x: 1 / 0), expect_independent=0)
    assert not [each for each in raised.traceback if each.path.parent == Path(leaks.__path__[0])]


def test_a_model_output_of_transformers():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=D, n_layer=1, n_head=2)
    report = run(
        transformers.GPT2LMHeadModel(config),
        torch.randint(9, (B, T)),
        lambda y: y.logits.square().mean(),
        expect_independent=0,
        expect_causal=[1, "transformer.h.0:1"],
    )
    assert answers(report) == ["held"] * 3


def test_every_output_is_checked():
    model = nn.Sequential(nn.Linear(D, D), Apply(lambda x: {"a": x.sum(), "b": (x, x.flip(0))}))
    assert answers(run(model, loss=lambda y: y["a"], expect_independent=0)) == ["failed"]


def test_aiming_at_submodules():
    report = run(Net(nn.Softmax(0)), expect_independent=["first:0", "mix:0", "absent:0"])
    assert answers(report)[:2] == ["held", "failed"]
    assert "`--expect-independent absent:0` was not checked" in conclusion(report)


@pytest.mark.parametrize(
    ("mix", "axis", "reason"),
    [
        (lambda x: x.mean(1), 1, "do not share an axis 1"),
        (lambda x: x, 5, "do not share an axis 5"),
        (lambda x: x * 0, 1, "zero everywhere"),
        (lambda x: (x - x.flip(1).flip(1) + 0 * x.flip(1)).sqrt(), 1, "is not finite"),
        (lambda x: torch.ones(B, T, D), 1, "no floating-point output"),
        (lambda x: x + Opaque.apply(x), 1, "inside `Opaque`"),
    ],
)
def test_what_cannot_be_checked_is_said(mix, axis, reason):
    report = run(Net(mix), expect_causal=axis)
    assert reason in answers(report)[0]
    assert "was not checked in `Net`" in conclusion(report)


def test_the_program_is_left_alone():
    def train(context):
        torch.manual_seed(0)
        fired = []

        def hooked(x):
            x.register_hook(lambda _: fired.append("tensor"))
            return x.softmax(0)

        model = Net(nn.Sequential(nn.BatchNorm1d(T), nn.Dropout(), Apply(hooked)))
        model.last.register_forward_hook(lambda *_: fired.append("forward"))
        model.last.register_full_backward_hook(lambda *_: fired.append("backward"))
        x = torch.randn(B, T, D)
        with context as report:
            model(x).square().sum().backward()
        assert not x.requires_grad
        state = [*model.buffers(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        return fired, [each.tolist() for each in state], report

    *traced, report = train(gradlint.trace(expect_independent=0))
    assert traced == list(train(contextlib.nullcontext())[:2])
    assert answers(report) == ["failed"]


def test_the_configuration(tmp_path, monkeypatch):
    (tmp_path / "gradlint.toml").write_text('expect-independent = 0\nexpect-causal = ["last:1"]')
    monkeypatch.chdir(tmp_path)
    assert answers(run(Net(nn.Softmax(0)))) == ["failed", "held"]
    assert answers(run(Net(nn.Softmax(0)), expect_independent=1)) == ["held", "held"]


def test_bad_input_gets_a_message(tmp_path):
    with pytest.raises(ValueError, match="neither an axis"):
        gradlint.trace(expect_causal=True)
    (tmp_path / "gradlint.toml").write_text("expect-causal = 1.5")
    with pytest.raises(ConfigError, match="expect-causal"):
        settings_for(str(tmp_path))
    result = CliRunner().invoke(trace, ["--expect-causal", "blocks", "train.py"])
    assert result.exit_code == 2
    assert "neither an axis" in result.output


@pytest.mark.parametrize(
    ("code", "options"), [("GL610", {"expect_independent": 0}), ("GL611", {"expect_causal": 2})]
)
def test_the_examples_of_the_rules(code, options, trace_source):
    bad, good = re.findall(r"```python\n(.*?)```", all_rules()[code].doc, re.DOTALL)
    assert [finding.code for finding in trace_source(bad, **options).findings] == [code]
    report = trace_source(good, **options)
    assert (report.findings, answers(report)) == ([], ["held"])


def test_a_recurrent_state_with_as_many_layers_as_samples_is_no_leak():
    lstm = torch.nn.LSTM(4, 6, num_layers=2, batch_first=True)
    with gradlint.trace(expect_independent=0) as report:
        lstm(torch.randn(2, 5, 4))[0].sum().backward()
    assert report.findings == []
