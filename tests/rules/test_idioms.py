"""Everyday code is derived: torch confirms each Function, and a wrong factor in it is found."""

import importlib.util
from pathlib import Path

import pytest

from gradlint.config import Settings
from gradlint.static.checker import Checker

torch = pytest.importorskip("torch")

PATH = Path(__file__).parents[2] / "fixtures" / "static" / "idioms.py"
SPEC = importlib.util.spec_from_file_location("idioms", PATH)
SPEC.loader.exec_module(idioms := importlib.util.module_from_spec(SPEC))
FUNCTIONS = {name: each for name, each in vars(idioms).items() if hasattr(each, "EXAMPLE")}


def checked(source):
    return Checker().check(str(PATH), Settings(), source.encode(), vets_fixes=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_confirms_the_gradient(name):
    generator = torch.Generator().manual_seed(0)

    def argument(given):
        if isinstance(given, tuple):
            return torch.randn(given, dtype=torch.double, generator=generator)
        return torch.tensor(given) if isinstance(given, list) else given

    first, *others = map(argument, FUNCTIONS[name].EXAMPLE)
    assert torch.autograd.gradcheck(FUNCTIONS[name].apply, [first.requires_grad_(), *others])


def test_each_function_is_derived_in_full():
    coverage = checked(PATH.read_text()).coverage
    assert [each.name for each in coverage if each.is_complete] == list(FUNCTIONS)


def test_a_wrong_factor_is_found_in_each():
    findings = checked(
        PATH.read_text()
        .replace("return r\n", "return 1.7 * r\n")
        .replace("return r, ", "return 1.7 * r, ")
    ).findings
    assert [(f.subject, f.evidence["factor"]) for f in findings] == [(n, 1.7) for n in FUNCTIONS]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("LayerNorm2d", " - h.mean(1, keepdim=True)", ""),
        ("Rotary", "(second, -first)", "(-second, first)"),
        ("GatedUnit", "da * a * (1 - b.sigmoid())", "da * a"),
        ("Recurrence", "if t > 0:", "if t > 1:"),
        ("BlockSoftmax", "(gb * yb).sum(-1, keepdim=True)", "gb.mean(-1, keepdim=True)"),
        ("Attention", "r = ds @ k", "r = ds.transpose(-1, -2) @ k"),
        ("TemporalShift", "r[:, 1:, :1] = g[:, :-1, :1]", "r[:, :-1, :1] = g[:, 1:, :1]"),
        ("Polar", "x[..., 0] * across", "across"),
        ("Crop", "(1, 1, 1, 1)", "(2, 0, 1, 1)"),
    ],
)
def test_a_wrong_formula_is_found(name, right, wrong):
    header, *classes = PATH.read_text().split("\nclass ")
    (body,) = (each for each in classes if each.startswith(f"{name}("))
    findings = checked(f"{header}\nclass {body.replace(right, wrong)}").findings
    assert [(each.code, each.severity) for each in findings] == [("GL102", "error")]
