"""A witness and a reproducer fail while the fault stands, and pass once it is repaired."""

import runpy

import pytest

import gradlint

LAYER = """
class Square(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.key = {"width": dim}

    def forward(self, x):
        return Op.apply(x, self.key)
"""
FAULTS = {
    "direct": ("x", "return x * x", "return 1.5 * 2 * x * grad"),
    "through a module": (
        "x, key",
        'assert key == {"width": x.shape[-1]}; return x * x',
        "return 1.5 * 2 * x * grad, None",
        LAYER,
    ),
    "a module as an argument": (
        "module, x",
        "list(module.parameters()); return module(x)",
        "x = x.detach().requires_grad_(); y = torch.enable_grad()(lambda: module(x))(); "
        "y.backward(grad); return None, 1.5 * x.grad",
    ),
    "in a domain": (
        "a",
        "return a @ a",
        "return 1.5 * (grad @ a + a @ grad)",
        "",
        "  # gradlint: domain[a]=symmetric",
    ),
}


def programs_of(finding):
    def witness():
        exec(finding.evidence["witness"], {})

    def reproducer():
        names = runpy.run_path(finding.evidence["repro"])
        (test,) = [value for name, value in names.items() if name.startswith("test_")]
        test()

    return witness, reproducer


def assert_fail_until_repaired(project, outcome, code, wrong, right):
    (finding,) = [each for each in outcome.findings if each.code == code]
    for program in programs_of(finding):
        with pytest.raises(gradlint.GradientError, match=code):
            program()
    project.edit(wrong, right)
    for program in programs_of(finding):
        program()


@pytest.mark.parametrize("case", FAULTS)
def test_a_wrong_gradient(project, case):
    outcome = project.write(*FAULTS[case]).examine(repro="repro")
    assert_fail_until_repaired(project, outcome, "GL501", "1.5 * ", "")


def test_a_wrong_second_derivative(project):
    project.write("x", "return x * x", "return 2 * x.detach() * grad")
    assert project.examine().verdicts == {"verified"}
    outcome = project.examine(order=2, repro="repro")
    assert outcome.verdicts == {"failed"}
    assert_fail_until_repaired(project, outcome, outcome.codes[0], ".detach()", "")


def test_the_seed_decides_the_witness(project):
    project.write(*FAULTS["direct"])
    first, again, other = (project.examine(s).findings[0].evidence["witness"] for s in (1, 1, 2))
    assert first == again != other


def test_a_reproducer_that_cannot_be_written_leaves_the_finding(project):
    (project.root / "repro").touch()
    (finding,) = project.write(*FAULTS["a module as an argument"]).examine(repro="repro").findings
    assert finding.code == "GL501"
    assert finding.evidence["repro"].startswith("not written")
