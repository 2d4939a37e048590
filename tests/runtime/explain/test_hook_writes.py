"""A hook that only means to look gets a warning where it writes; one that edits, a note at most."""

import pytest

PROGRAM = """
import functools, types
log, seen, state = [], {{}}, types.SimpleNamespace(total=0.0)
mask = torch.arange(8) % 2

def size(tensor):
    return tensor.abs_().mean()  # helper

def halve(tensor):
    tensor.mul_(0.5)

{hook}

first, second = nn.Linear(6, 8), nn.Linear(8, 3)
for step in range(2):
    h = first(torch.randn(10, 6)).tanh()
    {attach}
    ({loss}).square().sum().backward()
"""
LOOKING = [
    "log.append(g.abs_().mean().item())  # here",
    "g.pow_(2)  # here\nstate.total += g.sum()",
    "global total\ng **= 2  # here\ntotal = g.sum()",
    "g /= g.norm()  # here\nlog.append(g.clone())",
    "n = g.norm()\nif n > 0:\n    g.div_(n.clamp_min(1e-8))  # here\nlog.append(g)",
    "g -= g.mean()  # here\nspread = g.square().mean()\nlog.append(spread)",
    "g *= g  # here\nlog.append(g.sum())",
    "seen['h'] = g.data.abs_()  # here",
    "flat = g.detach().view(-1)\ntorch.abs(flat, out=flat)  # here\nlog.append(g.max())",
    "top = g.abs_().max()  # here\nif top > 0:\n    print(top)",
    "log.append(g.mul_(100).mean())  # here",
    "log.append(g.abs_().mean())  # here\nreturn g",
    "if step:\n    log.append(g.abs_().mean())  # here",
    "log.append(size(g))",
]
EDITING = [
    "g.clamp_(-0.01, 0.01)",
    "return g.clamp_(-0.01, 0.01)",
    "g.clamp_(-0.01, 0.01)\nlog.append(g.norm())",
    "log.append(g.clamp_(-0.01, 0.01).norm())",
    "g.mul_(mask)\nlog.append(g.norm())",
    "g[:, 0] = 0\nlog.append(g.norm())",
    "g *= 0.1\nlog.append(g.norm())",
    "log.append(g.norm())\ng /= g.norm()",
    "g /= g.norm()\nlog.append(g.clone())\nreturn g",
    "g -= g.mean()\ng /= g.std()",
    "n = g.norm()\ng /= n\nlog.append(n)",
    "n = g.norm()\nif n > 0.1:\n    g.mul_(0.1 / n)\nlog.append(g.norm())",
    "g.mul_(min(1.0, 0.1 / g.norm()))\nlog.append(g.norm())",
    "g.add_(torch.randn_like(g), alpha=0.1)\nlog.append(g.norm())",
    "s = g.sign()\ng.abs_().sqrt_().mul_(s)\nlog.append(g.norm())",
    "g.sign_()",
    "g /= g.shape[0]\nlog.append(g.norm())",
    "g.mul_(g.abs() > 0.1)\nlog.append(g.norm())",
    "halve(g)\nlog.append(g.norm())",
]
HARMLESS = [
    "g.nan_to_num_()",
    "g.clamp_(-1e9, 1e9)",
    "log.append(g.pow_(1).mean())",
    "log.append(g.abs().pow_(2).mean())",
    "g = g.clone()\nlog.append(g.abs_().mean())",
    "log.append(size(g.clone()))",
]
USED_ONCE, USED_TWICE = "second(h)", "second(h) + h[:, :3].sin()"


@pytest.fixture
def findings(trace_source):
    def trace(hook, attach="h.register_hook(hook)", loss=USED_ONCE):
        source = PROGRAM.format(hook=hook, attach=attach, loss=loss)
        lines = source.splitlines()
        found = trace_source(source).findings
        return [(f.code, f.severity.value, lines[f.line - 1].partition("# ")[2]) for f in found]

    return trace


def defined(body, parameters="g"):
    return f"def hook({parameters}):\n    " + body.replace("\n", "\n    ")


@pytest.mark.parametrize("loss", [USED_ONCE, USED_TWICE])
@pytest.mark.parametrize("body", LOOKING)
def test_a_hook_that_only_means_to_look_gets_a_warning(findings, body, loss):
    place = "here" if "# here" in body else "helper"
    assert findings(defined(body), loss=loss) == [("GL508", "warning", place)]


@pytest.mark.parametrize("body", EDITING)
def test_a_deliberate_edit_is_a_note(findings, body):
    assert {found[:2] for found in findings(defined(body))} == {("GL508", "note")}


@pytest.mark.parametrize("loss", [USED_ONCE, USED_TWICE, "second(h + h.sin())"])
@pytest.mark.parametrize("body", HARMLESS)
def test_a_write_that_leaves_the_gradient_as_it_was_is_nothing(findings, body, loss):
    assert findings(defined(body), loss=loss) == []


@pytest.mark.parametrize(
    "attach",
    [
        "h.register_hook(lambda g: log.append(g.abs_().mean()))",
        "h.register_hook(lambda g: seen.update(h=g.div_(g.norm())))",
        "first.bias.register_hook(lambda g: print(g.square_().sum()))",
        "first.weight.register_post_accumulate_grad_hook(lambda p: log.append(p.grad.abs_()))",
        "h.grad_fn.register_prehook(lambda gs: log.append(gs[0].abs_().mean()))",
        "h.grad_fn.register_hook(lambda gs, _: log.extend([g.abs_().sum() for g in gs]))",
        "second.register_full_backward_hook(lambda m, gs, _: log.append(gs[0].abs_().sum()))",
        "second.register_full_backward_pre_hook(lambda m, gs: log.append(gs[0].abs_().sum()))",
    ],
)
def test_every_kind_of_hook_is_seen(findings, attach):
    assert findings("", f"{attach}  # here") == [("GL508", "warning", "here")]


@pytest.mark.parametrize(
    ("hook", "attach"),
    [
        ("", "h.register_hook(lambda g: g.div_(g.norm()))"),
        ("", "h.register_hook(lambda g: halve(g))"),
        ("", "h.register_hook(lambda g: torch.tanh(g.mul_(2)))"),
        ("", "h.register_hook(lambda g: log.append(g.norm()) or g.mul_(2))"),
        (
            defined("for g in gs:\n    g.mul_(0.5)", "m, gs, _"),
            "second.register_full_backward_hook(hook)",
        ),
        (
            defined("log.append(mean.add_(g).pow_(2).sum())", "mean, g"),
            "h.register_hook(functools.partial(hook, torch.ones(10, 8)))",
        ),
        (
            defined("p.grad.div_(p.grad.norm())\nseen[p] = p.grad\np.grad = None", "p"),
            "step or first.weight.register_post_accumulate_grad_hook(hook)",
        ),
    ],
)
def test_near_misses_do_not_fail(findings, hook, attach):
    assert {severity for _, severity, _ in findings(hook, attach)} <= {"note"}
