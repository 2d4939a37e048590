"""Mistakes between backward and the weights, beside what people do there on purpose."""

import contextlib

import pytest
import torch
from torch import nn

import gradlint
from gradlint.results.sizes import MAX_SPANS

PRELUDE = """\
import copy, torch.nn.functional as F
def mlp(outputs=3):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))
def sgd(*parts):
    return torch.optim.SGD([p for part in parts for p in part.parameters()], 0.1)  # built
def loss(model):
    return model(torch.randn(6, 4)).square().mean()
clip = nn.utils.clip_grad_norm_
net = mlp()
"""
STEP = "opt.zero_grad(); loss(net).backward(); opt.step()"


def program(setup, *body, steps=4):
    lines = "".join(f"    {line}\n" for line in body)
    return f"{PRELUDE}{setup}\nfor n in range({steps}):\n{lines}"


def plain(*body, **options):
    return program("opt = sgd(net)", *body, **options)


def layers(*modules, before=""):
    return program(f"net = nn.Sequential({', '.join(modules)})\n{before}\nopt = sgd(net)", STEP)


LISTED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(4, 4) for _ in range(3)], nn.Linear(4, 1)
    def forward(self, x):
        return self.head(nn.Sequential(*self.layers).forward(x))
net = Net(); opt = sgd(net)"""
GAN = "gen, net = mlp(4), mlp(1); for_gen, opt = sgd(gen), sgd(net)"
CRITIC = "net(gen(torch.randn(6, 4)).detach()).mean().backward()"
GENERATOR = "for_gen.zero_grad(); (-net(gen(torch.randn(6, 4)))).mean().backward()"
SCALER = "opt = sgd(net); scaler = torch.amp.GradScaler('cpu', init_scale=1024.0)"
SCALED = "opt.zero_grad(); scaler.scale(100 * loss(net)).backward()"
VALUE = "net = mlp(1); opt = sgd(net); x, y = torch.randn(6, 4), torch.randn(6)"

# The code, a part of the line that is blamed, and the program.
FAULTS = {
    "never cleared": ("GL601", "step", plain("loss(net).backward()", "opt.step()")),
    "cleared on one branch": (
        "GL601",
        "step",
        plain("if n % 2: opt.zero_grad()", "loss(net).backward()", "opt.step()"),
    ),
    "accumulated and never cleared": (
        "GL601",
        "step",
        plain("loss(net).backward()", "if n % 2: opt.step()", steps=8),
    ),
    "a critic left out": (
        "GL604",
        "built",
        program(
            "critic = mlp(); opt = sgd(net)",
            "opt.zero_grad(); (loss(critic) + loss(net)).backward(); opt.step()",
        ),
    ),
    "clamped and never cleared": (
        "GL601",
        "step",
        plain(
            "loss(net).backward()",
            "for p in net.parameters(): p.grad.data.clamp_(-1, 1)",
            "opt.step()",
        ),
    ),
    "logged and lost": (
        "GL603",
        "zero_grad",
        plain(
            "loss(net).backward(); [p.grad.pow(2).sum() for p in net.parameters()]",
            "opt.zero_grad()",
            "opt.step()",
        ),
    ),
    "a new encoder left out": ("GL604", "built", program("opt = sgd(net[2])", STEP)),
    "broadcast target": (
        "GL608",
        "target - ",
        program(
            VALUE,
            "opt.zero_grad(); target = y + net(x).detach()",
            "(target - net(x)).norm().backward()",
            "opt.step()",
        ),
    ),
    "another phase": (
        "GL602",
        "detach",
        program(GAN, CRITIC, "opt.step(); opt.zero_grad()", GENERATOR, "for_gen.step()"),
    ),
    "cleared first": (
        "GL603",
        "zero_grad",
        plain("loss(net).backward()", "opt.zero_grad()", "opt.step()"),
    ),
    "zeroed first": (
        "GL603",
        "zero_",
        plain(
            "loss(net).backward()", "for p in net.parameters(): p.grad.data.zero_()", "opt.step()"
        ),
    ),
    "step first": (
        "GL603",
        "zero_grad",
        plain("opt.zero_grad()", "opt.step()", "loss(net).backward()"),
    ),
    "each micro-batch": (
        "GL603",
        "zero_grad",
        plain(
            "opt.zero_grad()",
            "loss(net).backward()",
            "clip(net.parameters(), 9)",
            "if n % 2: opt.step()",
        ),
    ),
    "no step": ("GL603", "backward", plain("opt.zero_grad()", "loss(net).backward()")),
    "no generator step": (
        "GL603",
        "for_gen",
        program(GAN, "opt.zero_grad()", CRITIC, "opt.step()", GENERATOR, steps=5),
    ),
    "no backward": ("GL603", "step", plain("loss(net)", "opt.step()")),
    "plain list": ("GL604", "built", program(LISTED, STEP)),
    "left out": ("GL604", "built", program("opt = sgd(net[0])", STEP)),
    "head replaced": ("GL604", "built", program("opt = sgd(net); net[2] = nn.Linear(8, 5)", STEP)),
    "rebuilt": ("GL604", "built", program("opt = sgd(net); net = mlp()", "net.zero_grad()", STEP)),
    "clipped after": ("GL605", "clip(", plain(STEP, "clip(net.parameters(), 1)")),
    "clipped before": (
        "GL605",
        "clip(",
        plain("opt.zero_grad()", "clip(net.parameters(), 1)", STEP),
    ),
    "spent iterator": (
        "GL605",
        "clip(",
        program(
            "weights = net.parameters(); opt = torch.optim.SGD(weights, 0.1)",
            "opt.zero_grad(); loss(net).backward()",
            "clip(weights, 1)",
            "opt.step()",
        ),
    ),
    "clipped while scaled": (
        "GL605",
        "clip(",
        program(SCALER, SCALED, "clip(net.parameters(), 1)", "scaler.step(opt); scaler.update()"),
    ),
    "two zero factors": (
        "GL606",
        "model(",
        layers(
            "nn.Linear(4, 2, False)",
            "nn.Linear(2, 3)",
            before="net[0].weight.data.zero_(); net[1].weight.data.zero_()",
        ),
    ),
    "softmax of one": ("GL606", "model(", layers("nn.Linear(4, 1)", "nn.Softmax(-1)")),
    "dead units": (
        "GL606",
        "model(",
        layers(
            "nn.Linear(4, 8)", "nn.ReLU()", "nn.Linear(8, 1)", before="net[0].bias.data.fill_(-50)"
        ),
    ),
    "underflow": (
        "GL606",
        "1e-9",
        program(
            "opt = sgd(net.half())",
            "opt.zero_grad()",
            "(1e-9 * net(torch.randn(6, 4).half()).float()).sum().backward()",
            "opt.step()",
        ),
    ),
    "state kept": (
        "GL607",
        "backward",
        program(
            "net, h = nn.Embedding(1, 4), 0; opt = sgd(net)",
            "opt.zero_grad(); h = (h + net.weight).tanh()",
            "h.sum().backward(retain_graph=True)",
            "opt.step()",
        ),
    ),
    "broadcast loss": (
        "GL608",
        "mse",
        program(VALUE, "opt.zero_grad()", "F.mse_loss(net(x), y).backward()", "opt.step()"),
    ),
    "broadcast weights": (
        "GL608",
        "* y",
        program(VALUE, "opt.zero_grad()", "(-net(x) * y).mean().backward()", "opt.step()"),
    ),
}
DELIBERATE = {
    "accumulation": plain(
        "loss(net).backward()", "if n % 3 == 2: opt.step(); net.zero_grad(False)", steps=9
    ),
    "closure": program(
        "opt = torch.optim.LBFGS(net.parameters(), 0.1, 3)",
        "opt.step(lambda: (opt.zero_grad(), (l := loss(net)).backward(), l)[-1])",
    ),
    "gan": program(
        GAN,
        "opt.zero_grad()",
        CRITIC,
        "opt.step()",
        f"if n % 2: {GENERATOR}; for_gen.step()",
        steps=6,
    ),
    "two rhythms": program(
        "opt, slow = sgd(net[0]), sgd(net[2])",
        STEP,
        "if n % 2: slow.step(); slow.zero_grad()",
        steps=6,
    ),
    "shared trunk": program(
        "heads = [nn.Linear(3, 1), nn.Linear(3, 1)]; opts = [*map(sgd, heads)]; opt = sgd(net)",
        "heads[0](net(torch.randn(4))).sum().backward(); opts[0].step()",
        "heads[1](net(torch.randn(4))).sum().backward(); opts[1].step()",
        "opt.step(); [each.zero_grad() for each in (opt, *opts)]",
    ),
    "adversarial": plain(
        "x = torch.randn(4, requires_grad=True); net(x).sum().backward()",
        "x = (x + x.grad.sign()).detach(); opt.zero_grad()",
        "net(x).sum().backward(); opt.step(); opt.zero_grad()",
    ),
    "sharpness": plain(
        "loss(net).backward(); shifts = [p.grad / 9 for p in net.parameters()]",
        STEP,
        "opt.zero_grad()",
    ),
    "momentum by hand": plain(
        "loss(net).backward(); opt.step()", "for p in net.parameters(): p.grad.mul_(0.9)"
    ),
    "cleared natively": plain(
        "loss(net).backward(); opt.step()",
        "with torch._C.DisableTorchFunction(): opt.zero_grad(False)",
    ),
    "master weights": program(
        "masters = copy.deepcopy(net); opt = sgd(masters)",
        "loss(net).backward()",
        "for m, p in zip(masters.parameters(), net.parameters()): m.grad, p.grad = p.grad, None",
        "opt.step(); net.load_state_dict(masters.state_dict())",
    ),
    "updated by hand": program(
        "opt = sgd(net[0])",
        "net.zero_grad(); loss(net).backward(); opt.step()",
        "for p in net[2].parameters(): p.data -= 0.1 * p.grad",
    ),
    "steps in hooks": program(
        "opts = {p: torch.optim.SGD([p], 0.1) for p in net.parameters()}\n"
        "for p in opts: p.register_post_accumulate_grad_hook(\n"
        "    lambda p: opts[p].step() or opts[p].zero_grad())",
        "loss(net).backward()",
    ),
    "staged freezing": plain("net[0].requires_grad_(n > 2)", STEP, steps=5),
    "fixed network": program(
        "judge = nn.Linear(3, 1).eval(); opt = sgd(net)",
        "opt.zero_grad(); judge(net(torch.randn(4))).sum().backward(); opt.step()",
    ),
    "a warm-up pass": program("opt = sgd(net); loss(net).backward()", STEP),
    "clipped in a closure": plain(
        "opt.step(lambda: (opt.zero_grad(), loss(net).backward(), clip(net.parameters(), 1)))"
    ),
    "a step that raises": program(
        "opt = sgd(net)\ntry: opt.step(lambda: 1 / 0)\nexcept ZeroDivisionError: pass", STEP
    ),
    "combined by hand": plain(
        "opt.zero_grad(); loss(net).backward(); kept = [2 * p.grad for p in net.parameters()]",
        "opt.zero_grad()",
        "for p, g in zip(net.parameters(), kept): p.grad = g",
        "opt.step()",
    ),
    "norm logged": plain(STEP, "clip(net.parameters(), float('inf'))"),
    "unscaled first": program(
        SCALER,
        SCALED,
        "scaler.unscale_(opt); clip(net.parameters(), 1)",
        "scaler.step(opt); scaler.update()",
    ),
    "bound scaled too": program(
        SCALER,
        SCALED,
        "clip(net.parameters(), scaler.get_scale())",
        "scaler.step(opt); scaler.update()",
    ),
    "one zero factor": layers(
        "nn.Linear(4, 2, False)", "nn.Linear(2, 3)", before="net[1].weight.data.zero_()"
    ),
    "idle expert": program(
        "idle = nn.Linear(4, 3); opt = sgd(net, idle)",
        "opt.zero_grad(); (loss(net) + idle(torch.ones(0, 4)).relu().sum()).backward(); opt.step()",
    ),
    "pairwise": program(
        VALUE,
        "opt.zero_grad(); s = net(x)",
        "((s - s[:, 0]).exp().mean() + (s - y).abs().amin(1).mean()).backward()",
        "opt.step()",
    ),
    "metric of weight zero": plain(
        "opt.zero_grad(); out = net(torch.randn(6, 4))",
        "(out.square().mean() + 0.0 * out.argmax(1).float().mean()).backward(); opt.step()",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_mistake_is_found_at_its_line(name, trace_source):
    code, text, source = FAULTS[name]
    (finding,) = trace_source(source, time_budget=0).failing()
    assert finding.code == code, finding.message
    assert text in source.splitlines()[finding.line - 1]
    assert finding.evidence["step"] > 0


@pytest.mark.parametrize("name", DELIBERATE)
def test_what_is_done_on_purpose_is_silent(name, trace_source):
    report = trace_source(DELIBERATE[name], time_budget=0)
    assert [finding.message for finding in report.findings] == []
    assert report.summary["optimiser_steps"] > 2


@pytest.mark.parametrize(
    "source",
    [
        plain("opt.zero_grad(); loss(net).backward()", "if n not in (2, 6): opt.step()", steps=9),
        program(
            VALUE, "opt.zero_grad()", "(-(net(x) - y).square()).exp().mean().backward(); opt.step()"
        ),
    ],
    ids=["skipped spikes", "a kernel of all pairs"],
)
def test_what_may_be_meant_is_a_note(source, trace_source):
    assert [finding.severity for finding in trace_source(source, time_budget=0).findings] == [
        "note"
    ]


def test_a_backbone_that_is_left_out_is_a_note(trace_source):
    loaded = "net.load_state_dict(mlp().state_dict()); opt = sgd(net[2])"
    (finding,) = trace_source(program(loaded, STEP)).findings
    assert (finding.code, finding.severity) == ("GL604", "note")
    assert sorted(finding.evidence["parameters"]) == ["0.bias", "0.weight"]


def test_the_default_runs_to_the_third_update_and_steps_keeps_its_meaning(run_trace):
    source = "import torch\nfrom torch import nn\n" + DELIBERATE["accumulation"].replace(
        "(9)", "(99)"
    )
    summary = run_trace(source).summary
    assert (summary["steps"], summary["optimiser_steps"], summary["stopped"]) == (9, 3, True)
    short = run_trace(source, "--steps", "2")
    assert (short.summary["steps"], short.summary["optimiser_steps"], short.status) == (2, 0, 0)
    assert "no optimiser step" in short.stderr


def test_watching_names_the_first_bad_step_and_the_flags_that_trace_it(run_trace):
    body = ("opt.zero_grad()", "(loss(net) * (n != 40)).sqrt().backward()", "opt.step()")
    source = "import torch\nfrom torch import nn\n" + plain(*body, steps=50)
    watched = run_trace(source, "--watch")
    (finding,) = watched.findings
    assert (finding["code"], finding["evidence"]["step"]) == ("GL609", 41)
    assert (watched.summary["steps"], watched.summary["watched"]) == (50, 47)
    traced = run_trace(source, *finding["evidence"]["flags"].split())
    assert [each["code"] for each in traced.findings] == ["GL517"]


def test_a_watched_run_is_unchanged_and_its_history_is_bounded():
    def train(context):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        with context as report:
            optimiser = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(300):
                optimiser.zero_grad()
                model(torch.randn(3)).sum().backward()
                optimiser.step()
        return report, model[0].weight.tolist()

    report, weights = train(gradlint.trace(watch=True))
    assert weights == train(contextlib.nullcontext())[1]
    samples = report.graphs[0].history["0"]
    assert MAX_SPANS // 2 <= len(samples) <= MAX_SPANS
    assert samples[-1][0] > 280
    assert all(norm > 0 and 0 < ratio < 1 for _, norm, ratio in samples)


def test_a_watch_that_began_inside_backward_leaves_no_mode_behind():
    model = nn.Linear(2, 2)
    with gradlint.trace(watch=True) as report:
        for _ in range(5):
            model(torch.ones(2)).sum().backward()
    assert report.summary["watched"] == 2
    assert not torch.overrides.has_torch_function([torch.ones(1)])


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_watch_sees_a_sparse_gradient_and_one_in_a_closure(has_closure):
    model = nn.Embedding(4, 2, sparse=True)

    def differentiate():
        model.zero_grad()
        (model(torch.tensor([1])).sum() * (torch.nan if step == 5 else 1)).backward()

    with gradlint.trace(watch=True) as report:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(1, 7):  # noqa: B007
            optimiser.step(differentiate if has_closure else differentiate())
    (finding,) = report.findings
    assert finding.message.endswith("NaN or Inf after backward pass 5")


def test_a_long_accumulation_is_healthy():
    model = nn.Linear(2, 2)
    with gradlint.trace() as report:
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            for _ in range(80):
                model(torch.randn(2)).sum().backward()
            optimiser.step()
    assert report.findings == []
