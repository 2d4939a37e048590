"""What each sample weighs and what an update did, beside the programs that look alike."""

import pytest

PRELUDE = """\
import contextlib, copy, torch, torch.nn.functional as F
from torch import nn
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
def loss(rows=6):
    return net(torch.randn(rows, 4).to(net[0].weight.dtype)).square().mean()
def tokens(count):
    labels = torch.randint(3, (8,)).masked_fill(torch.arange(8) >= count, -100)
    return net(torch.randn(8, 4)), labels
def sgd(part=net, rate=0.05, **options):
    return torch.optim.SGD(part.parameters(), rate, **options)
"""
STEP = "opt.zero_grad(); loss().backward(); opt.step()"
SCALER = "opt = sgd(); scaler = torch.amp.GradScaler('cpu', init_scale=64.0)"
MASTERS = "masters = copy.deepcopy(net); opt = sgd(masters)"
PAIRS = "zip(masters.parameters(), net.parameters())"


def program(setup, *body, steps=4):
    lines = "".join(f"    {line}\n" for line in body)
    return f"{PRELUDE}{setup}\nfor n in range({steps}):\n{lines}"


def window(items, body):
    return program("opt = sgd()", "opt.zero_grad()", f"for k in {items}: {body}", "opt.step()")


def by_hand(*body):
    return program("", *body[:-1], f"for p in net.parameters(): {body[-1]}")


def schedule(factor, steps=4):
    setup = f"opt = sgd(); rates = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: {factor})"
    return program(setup, STEP, "rates.step()", steps=steps)


# The code, a part of the line that is blamed, and the program.
FAULTS = {
    "mean of means": (
        "GL632",
        "cross_entropy",
        window("(2, 8, 5)", "(F.cross_entropy(*tokens(k)) / 3).backward()"),
    ),
    "mean of masked means": (
        "GL632",
        "sum",
        window(
            "(2, 8)", "m = torch.arange(8) < k; ((tokens(8)[0][:, 0] * m).sum() / k).backward()"
        ),
    ),
    "mean of ragged means": ("GL632", "mean", window("(3 + n, 9 + n, 5)", "loss(k).backward()")),
    "by position": ("GL632", "backward", window("(1, 2, 3)", "(loss() / k).backward()")),
    "only the last": ("GL632", "backward", window("(1, 1, 3)", "(loss() / k).backward()")),
    "divided twice": ("GL632", "backward", window("range(3)", "(loss() / 3 / 3).backward()")),
    "by the steps so far": (
        "GL632",
        "backward",
        program("opt = sgd()", "opt.zero_grad(); (loss() / (n + 1)).backward()", "opt.step()"),
    ),
    "inverted test": (
        "GL632",
        "step",
        program(
            "opt = sgd()",
            "loss().backward()",
            "if (n + 1) % 3:",
            "    opt.step(); opt.zero_grad()",
            steps=7,
        ),
    ),
    "an optimiser for every step": (
        "GL639",
        "Adam",
        program("", "opt = torch.optim.Adam(net.parameters())", STEP),
    ),
    "the loop variable is updated": (
        "GL604",
        "p = p",
        by_hand("net.zero_grad(); loss().backward()", "p = p - 0.1 * p.grad"),
    ),
    "inverted comparison": (
        "GL632",
        "step",
        program(
            "opt = sgd()",
            "loss().backward()",
            "if (n + 1) % 3 != 0: opt.step(); opt.zero_grad()",
            steps=7,
        ),
    ),
    "backward on a running sum": (
        "GL632",
        "backward",
        window(
            "range(3)", "total = loss() + (total if k else 0); total.backward(retain_graph=True)"
        ),
    ),
    "averaged the wrong way round": (
        "GL633",
        "lerp_",
        program(
            "opt = sgd(); masters = copy.deepcopy(net)",
            STEP,
            f"for m, p in {PAIRS}: p.data.lerp_(m.data, 0.999)",
        ),
    ),
    "stepped by hand as well": (
        "GL601",
        "-=",
        program("opt = sgd()", STEP, "for p in net.parameters(): p.data -= 0.1 * p.grad"),
    ),
    "uphill on a likelihood written out": (
        "GL636",
        "+=",
        by_hand(
            "net.zero_grad(); (-tokens(8)[0].log_softmax(1)[:, 0]).mean().backward()",
            "p.data += 0.01 * p.grad",
        ),
    ),
    "uphill on a product": (
        "GL636",
        "+=",
        by_hand(
            "net.zero_grad(); d = tokens(8)[0]; (0.5 * (d * d)).mean().backward()",
            "p.data += 0.01 * p.grad",
        ),
    ),
    "a module hooked again": (
        "GL634",
        "register_full",
        program("opt = sgd()", "net[2].register_full_backward_hook(lambda *_: None)", STEP),
    ),
    "hooked again after accumulation": (
        "GL634",
        "register_post",
        program("opt = sgd()", "net[0].bias.register_post_accumulate_grad_hook(print)", STEP),
    ),
    "a clamped softmax": (
        "GL638",
        "softmax",
        program(
            "",
            "out, labels = tokens(8); p = out.softmax(1)",
            "F.cross_entropy(p.clamp(min=1e-7), labels).backward()",
        ),
    ),
    "the second optimiser holds a copy": (
        "GL604",
        "other =",
        program(
            "actor = nn.Linear(4, 1); target = copy.deepcopy(actor); opt = sgd()\n"
            "other = torch.optim.SGD(target.parameters(), 0.1)",
            STEP,
            "if n == 3: actor(torch.randn(6, 4)).mean().backward(); other.step()",
        ),
    ),
    "fast weights that are new leaves": (
        "GL518",
        "detach",
        program(
            "opt = sgd(); slow = dict(net.named_parameters())",
            "inner = dict(zip(slow, torch.autograd.grad(loss(), [*slow.values()])))",
            "fast = {k: (slow[k] - inner[k]).detach().requires_grad_() for k in slow}",
            "torch.func.functional_call(net, fast, torch.randn(6, 4)).mean().backward()",
            "opt.step()",
        ),
    ),
    "rate of zero": ("GL633", "step", schedule("n // 1000")),
    "rate gone after a step": ("GL633", "step", schedule("max(0, 1 - n)", steps=5)),
    "rounded away": ("GL633", "step", program("opt = sgd(net.bfloat16(), 1e-5)", STEP)),
    "a step that writes nothing": (
        "GL633",
        "opt.step",
        program(
            "class Plain(torch.optim.Optimizer):\n"
            "    def step(self):\n"
            "        for p in self.param_groups[0]['params']: p = p - 0.1 * p.grad\n"
            "opt = Plain(net.parameters(), {})",
            STEP,
        ),
    ),
    "restored": (
        "GL633",
        "load_state_dict",
        program(
            "opt = sgd(); best = copy.deepcopy(net.state_dict())", STEP, "net.load_state_dict(best)"
        ),
    ),
    "two optimisers": (
        "GL601",
        "also",
        program("opt, also = sgd(), sgd(net[0])", STEP, "also.step()"),
    ),
    "listed twice": (
        "GL601",
        "SGD(",
        program("opt = torch.optim.SGD([*net.parameters(), net[0].weight], 0.1)", STEP),
    ),
    "a stale master": (
        "GL601",
        "opt.step",
        program(
            MASTERS,
            "net.zero_grad(); loss().backward()",
            f"for m, p in list({PAIRS})[2 * (n > 0):]: m.grad = p.grad.clone()",
            "opt.step(); net.load_state_dict(masters.state_dict())",
        ),
    ),
    "never cleared by hand": (
        "GL601",
        "backward",
        by_hand("loss().backward()", "p.data -= 0.1 * p.grad"),
    ),
    "uphill by hand": (
        "GL636",
        "+=",
        by_hand("net.zero_grad(); loss().backward()", "p.data += 0.01 * p.grad"),
    ),
    "a negative rate": ("GL636", "step", schedule("0.5 - n")),
    "hooked again": (
        "GL634",
        "register_hook",
        program("opt = sgd()", "net[0].bias.register_hook(lambda g: g / 2)", STEP),
    ),
    "never unscaled": (
        "GL635",
        "opt.step",
        program(SCALER, "opt.zero_grad(); scaler.scale(loss() / 99).backward()", "opt.step()"),
    ),
    "an overflow that stays": (
        "GL635",
        "backward",
        program(
            f"{SCALER}\nfor p in net.parameters(): p.grad = torch.full_like(p, torch.inf)",
            "scaler.scale(loss()).backward()",
            "scaler.step(opt); scaler.update()",
            steps=5,
        ),
    ),
    "cancelled by a norm": (
        "GL637",
        "shift(",
        program(
            "shift = nn.Linear(2, 1); opt = sgd(nn.ModuleList([net, shift]))",
            "h = net[0](torch.randn(6, 4)) + shift(torch.randn(6, 2))",
            "opt.zero_grad(); net[2](F.layer_norm(h, [8])).square().mean().backward(); opt.step()",
        ),
    ),
    "two sigmoids": (
        "GL638",
        "sigmoid",
        program(
            "",
            "p = net(torch.randn(6, 4)).sigmoid()",
            "F.binary_cross_entropy_with_logits(p.view(-1), torch.ones(18)).backward()",
        ),
    ),
    "no logarithm": ("GL638", "nll", program("", "F.nll_loss(*tokens(8)).backward()")),
    "another optimiser's parameters clipped": (
        "GL605",
        "clip",
        program(
            "opt, idle = sgd(net[0]), sgd(net[2])",
            "net.zero_grad(); loss().backward()",
            "nn.utils.clip_grad_norm_(net[2].parameters(), 0.1)",
            "opt.step()",
            "net.zero_grad(); loss().backward(); idle.step()",
        ),
    ),
    "the loss of a copy": (
        "GL603",
        "other.step",
        program(
            "actor = nn.Linear(4, 1); target = copy.deepcopy(actor).eval()\n"
            "opt, other = sgd(), sgd(actor); actor(torch.randn(4))",
            STEP,
            "target(torch.randn(6, 4)).mean().backward()",
            "other.step()",
        ),
    ),
}
CORRECT = {
    "a new optimiser without state": program("", "opt = sgd()", STEP),
    "a new optimiser for each task": program(
        "", "opt = torch.optim.Adam(net.parameters())", f"for _ in range(2): {STEP}"
    ),
    "a new optimiser for each episode": program(
        "",
        "net[0].reset_parameters(); opt = torch.optim.Adam(net.parameters())",
        STEP,
    ),
    "fast weights from a loop variable": program(
        "",
        "net.zero_grad(); loss().backward(); fast = []",
        "for p in net.parameters():",
        "    p = p - 0.1 * p.grad",
        "    fast.append(p)",
    ),
    "a token mean": window(
        "(2, 8, 5)", "(F.cross_entropy(*tokens(k), reduction='sum') / 15).backward()"
    ),
    "means weighed by their counts": window(
        "(2, 8, 5)", "(F.cross_entropy(*tokens(k)) * k / 15).backward()"
    ),
    "weights given to backward": window(
        "(2, 8)", "F.cross_entropy(*tokens(k)).backward(torch.tensor(k / 10))"
    ),
    "a short last batch": window("(8, 8, 3)", "(loss(k) / 3).backward()"),
    "a discount": window("range(4)", "(0.9**k * loss()).backward()"),
    "a running mean of gradients": window(
        "(1, 2, 3)",
        "[p.grad.mul_(1 - 1 / k) for p in net.parameters() if k > 1]; (loss() / k).backward()",
    ),
    "a term that decays": program(
        "opt = sgd()",
        "opt.zero_grad(); (loss() + tokens(8)[0].abs().mean() / (n + 1)).backward(); opt.step()",
    ),
    "a short first window": program(
        "opt = sgd()",
        "(loss() / 3).backward()",
        "if n % 3 == 0: opt.step(); opt.zero_grad()",
        steps=8,
    ),
    "a warm-up from zero": schedule("n / 1000"),
    "a decay to zero": schedule("max(0, 1 - n / 4)", steps=7),
    "a group frozen by its rate": program(
        "opt = sgd(net[2]); opt.add_param_group({'params': net[0].parameters(), 'lr': 0.0})", STEP
    ),
    "bfloat16 at a high rate": program(
        "opt = torch.optim.Adam(net.bfloat16().parameters(), 0.01)", STEP
    ),
    "a step that is tried out": program(
        "opt = sgd(); start = copy.deepcopy(net.state_dict())",
        STEP,
        "loss(); net.load_state_dict(start)",
    ),
    "averaged weights swapped in and out": program(
        "opt = sgd(); average = copy.deepcopy(net.state_dict())",
        STEP,
        "own = copy.deepcopy(net.state_dict())",
        "net.load_state_dict(average); net.load_state_dict(own)",
    ),
    "a multiplier on its bound": program(
        "weight = nn.Parameter(torch.zeros(1)); opt = torch.optim.SGD([weight], 0.1)",
        "opt.zero_grad(); (3 * weight).sum().backward(); opt.step(); weight.data.clamp_(min=0)",
    ),
    "all rows but one restored": program(
        "table = nn.Embedding(200, 4); opt = sgd(table); start = table.weight.data.clone()",
        "opt.zero_grad(); table(torch.arange(200)).square().sum().backward(); opt.step()",
        "table.weight.data[2:] = start[2:]; table.weight.data[0] = start[0]",
    ),
    "weight decay by hand": program(
        "opt = sgd()", STEP, "for p in net.parameters(): p.grad.abs(); p.data *= 0.99"
    ),
    "a loss for each time step": window(
        "range(3)",
        "h = (h.tanh() if k else 0) + tokens(8)[0]; h.square().mean().backward(retain_graph=True)",
    ),
    "first-order MAML": program(
        "opt = sgd(); slow = dict(net.named_parameters())",
        "inner = dict(zip(slow, torch.autograd.grad(loss(), [*slow.values()])))",
        "fast = {k: slow[k] - inner[k] for k in slow}; opt.zero_grad()",
        "torch.func.functional_call(net, fast, torch.randn(6, 4)).mean().backward(); opt.step()",
    ),
    "a prior's term for a categorical sample": program(
        "opt = sgd(); prior = torch.distributions.Categorical(torch.ones(3))",
        "guide = torch.distributions.Categorical(logits=tokens(8)[0]); z = guide.sample()",
        "surrogate = (guide.log_prob(z) * torch.rand(8)).sum() + prior.log_prob(z).sum()",
        "opt.zero_grad(); surrogate.backward(); opt.step()",
    ),
    "a module's hook that is removed": program(
        "opt = sgd()",
        "with net[2].register_full_backward_hook(lambda *_: None): " + STEP,
    ),
    "an optimiser inside another": program(
        "class Outer(torch.optim.Optimizer):\n"
        "    def step(self): inner.step()\n"
        "inner, opt = sgd(), Outer(net.parameters(), {})",
        STEP,
    ),
    "a constant gradient through masters": program(
        MASTERS,
        "net.zero_grad(); sum(p.sum() for p in net.parameters()).backward()",
        f"for m, p in {PAIRS}: m.grad = p.grad.clone()",
        "opt.step(); net.load_state_dict(masters.state_dict())",
    ),
    "cleared by a product": by_hand("loss().backward()", "p.data -= 0.1 * p.grad; p.grad *= 0"),
    "momentum by hand": by_hand("loss().backward()", "p.data -= 0.1 * p.grad; p.grad *= 0.9"),
    "ascent on a likelihood": by_hand(
        "net.zero_grad(); (-loss()).backward()", "p.data += 0.1 * p.grad"
    ),
    "ascent on a reward": by_hand(
        "net.zero_grad(); tokens(8)[0].log_softmax(1)[:, 0].mean().backward()",
        "p.data += 0.1 * p.grad",
    ),
    "maximize": program("opt = sgd(maximize=True)", STEP),
    "an attack": program(
        "x = torch.randn(6, 4, requires_grad=True); net.requires_grad_(False)",
        "x.grad = None; net(x).square().mean().backward(); x.data += 0.1 * x.grad",
    ),
    "a hook that is removed": program(
        "opt = sgd()",
        "handle = net[0].bias.register_hook(lambda g: g / 2)",
        STEP,
        "handle.remove()",
    ),
    "unscaled by hand": program(
        SCALER,
        "opt.zero_grad(); scaler.scale(loss()).backward()",
        "for p in net.parameters(): p.grad /= 64",
        "opt.step()",
    ),
    "scaled accumulation": program(
        SCALER,
        "scaler.scale(loss() / 4).backward()",
        "if n % 4 == 3: scaler.step(opt); scaler.update(); opt.zero_grad()",
        steps=8,
    ),
    "a bias before a norm": program("net.insert(1, nn.BatchNorm1d(8)); opt = sgd()", STEP),
    "a tiny gain": program(
        "shift = nn.Linear(4, 8); opt = sgd(nn.ModuleList([net, shift]))",
        "h = net[0](torch.randn(6, 4)) + 1e-7 * shift(torch.randn(1, 4))",
        "opt.zero_grad(); net[2](h).square().mean().backward(); opt.step()",
    ),
    "log_softmax twice": program(
        "", "out, labels = tokens(8); F.cross_entropy(out.log_softmax(1), labels).backward()"
    ),
    "clipped before two steps": program(
        "opt, other = sgd(net[0]), sgd(net[2])",
        "net.zero_grad(); loss().backward(); nn.utils.clip_grad_norm_(net[2].parameters(), 0.1)",
        "opt.step(); other.step()",
    ),
    "gradients made in hooks": program(
        "opt, made = sgd(), {}\n"
        "for p in net.parameters(): p.register_hook(lambda g, p=p: made.update({p: g.sign()}))",
        "opt.zero_grad(); loss().backward()",
        "for p in net.parameters(): p.grad = made[p]",
        "opt.step()",
    ),
    "a model with its own `parameters`": program(
        "opt = sgd(); net.parameters = lambda: opt.param_groups[0]['params']", STEP
    ),
}
FROZEN_UNTIL = (
    "opt.zero_grad()",
    "with torch.set_grad_enabled(n >= {}): h = net[0](torch.randn(6, 4))",
    "net[2](h).square().mean().backward(); opt.step()",
)
STAGED = {
    "no_grad at first": lambda n: program(
        "opt = sgd()", *(s.format(n) for s in FROZEN_UNTIL), steps=8
    ),
    "joins later": lambda n: program(
        "opt = sgd(net[0])",
        f"if n == {n}: opt.add_param_group({{'params': net[2].parameters()}})",
        "net.zero_grad(); loss().backward(); opt.step()",
        steps=8,
    ),
    "a generator that waits": lambda n: program(
        "opt, generator = sgd(net[2]), sgd(net[0])",
        "opt.zero_grad(); net[2](net[0](torch.randn(6, 4)).detach()).mean().backward(); opt.step()",
        f"if n >= {n}: generator.zero_grad(); loss().backward()",
        "generator.step(); generator.zero_grad()",
        steps=8,
    ),
    "a long window": lambda n: program(
        "opt = sgd()", "loss().backward()", f"if n == {n}: opt.step(); opt.zero_grad()", steps=8
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_mistake_is_found_at_its_line(name, trace_source, monkeypatch):
    monkeypatch.setattr("gradlint.core.monitor.Monitor.may_go_on", lambda *_: False)
    code, text, source = FAULTS[name]
    (finding,) = trace_source(source, time_budget=0).failing()
    assert finding.code == code, finding.message
    assert text in source.splitlines()[finding.line - 1]


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_is_silent(name, trace_source):
    report = trace_source(CORRECT[name], time_budget=0)
    assert [each.message for each in report.findings] == []
    assert "internal_errors" not in report.summary


def test_the_weights_of_the_samples_are_given(trace_source):
    (finding,) = trace_source(FAULTS["mean of means"][2], time_budget=0).findings
    assert finding.evidence["weights"] == pytest.approx([1 / 6, 1 / 24, 1 / 15])


@pytest.mark.parametrize("name", STAGED)
def test_a_later_stage_settles_a_suspicion_and_an_unseen_one_leaves_a_note(
    name, trace_source, monkeypatch
):
    monkeypatch.setattr("gradlint.core.monitor.Monitor.stops_program", True)
    assert trace_source(STAGED[name](5), time_budget=0).findings == []
    (note,) = trace_source(STAGED[name](99), time_budget=0).findings
    assert note.severity == "note"
    assert note.message.endswith("a later step may change this")


@pytest.mark.parametrize(
    ("name", "severity"),
    [("no_grad at first", "warning"), ("joins later", "warning"), ("a long window", "note")],
)
def test_a_block_that_has_ended_does_not_guess_at_later_stages(name, severity, trace_source):
    assert [f.severity for f in trace_source(STAGED[name](99), time_budget=0).findings] == [
        severity
    ]


LATE_SUSPICIONS = {
    "GL602": program(
        "opt, generator = sgd(net[2]), sgd(net[0])",
        STEP,
        "if n % 5 == 4: (-loss()).backward(); generator.step(); generator.zero_grad()",
        steps=99,
    ),
    "GL633": program(
        "net[2].weight.data.zero_(); opt = torch.optim.Adam(net.bfloat16().parameters(), 1e-5)",
        STEP,
        steps=99,
    ),
}


@pytest.mark.parametrize("code", LATE_SUSPICIONS)
def test_the_trace_waits_for_a_fault_that_three_steps_only_hint_at(code, run_trace):
    traced = run_trace(LATE_SUSPICIONS[code])
    assert [(each["code"], each["severity"]) for each in traced.findings] == [(code, "warning")]
    assert traced.summary["steps"] < 15


def test_a_gradient_that_no_step_finds_does_not_hide_a_cut(trace_source):
    source = program(
        "opt, generator = sgd(net[2]), sgd(net[0])",
        STEP,
        "generator.zero_grad(); fake = net[0](torch.randn(6, 4)).detach()",
        "net[2](fake).mean().backward(); generator.step()",
    )
    (line,) = (f.line for f in trace_source(source, time_budget=0).failing() if f.code == "GL518")
    assert "detach" in source.splitlines()[line - 1]


def test_a_network_that_judges_output_and_target_is_a_note(trace_source):
    source = program(
        "judge = nn.Linear(3, 5); opt = sgd()",
        "with torch.no_grad(): target = judge(torch.randn(6, 3))",
        "opt.zero_grad(); F.l1_loss(judge(net(torch.randn(6, 4))), target).backward(); opt.step()",
    )
    assert [(f.code, f.severity) for f in trace_source(source).findings] == [("GL604", "note")]


@pytest.mark.parametrize(
    ("until", "steps", "passes", "severities"),
    [(8, 999, 9, []), (999, 999, 50, ["note"])],
    ids=["settled", "cut short"],
)
def test_the_trace_goes_on_while_a_suspicion_is_open(until, steps, passes, severities, run_trace):
    traced = run_trace(
        program("opt = sgd()", *(s.format(until) for s in FROZEN_UNTIL), steps=steps)
    )
    assert traced.summary["steps"] == passes
    assert [each["severity"] for each in traced.findings] == severities
