import json
import os
import re
import stat

import pytest
import torch
from click.testing import CliRunner

from gradlint.catalog import all_rules
from gradlint.cli import main
from gradlint.static.fixes import FIXES

TEMPLATE = """\
import torch


class Op(torch.autograd.Function):  # caf\xe9
    @staticmethod
    def forward(ctx, x, y, alpha):
        {forward}

    @staticmethod
    def backward(ctx, grad):
        {backward}
"""
SAVE = "ctx.save_for_backward(x, y)  # both"
UNPACK = "x, y = ctx.saved_tensors  # again"
PRODUCT = "return grad * y, grad * x, None"
BROKEN = {
    "factor": (["return 4 * x + y"], ["return grad, grad, None  # one"]),
    "sum": (["return 3 * (x + x) + y"], ["return grad + grad, grad, None"]),
    "option": (["ctx.alpha = alpha", "return alpha * x + y"], ["return grad, grad, None"]),
    "order": ([SAVE, "return x * y"], ["y, x = ctx.saved_tensors", PRODUCT]),
    "none": (
        [SAVE, "return x * y"],
        [UNPACK, "return (", "    grad * y,", "    grad * x,  # y", ")"],
    ),
    "attribute": (
        ["ctx.x = x  # kept", "ctx.save_for_backward(y)", "return x * y"],
        ["x = ctx.x  # read", "(y,) = ctx.saved_tensors", PRODUCT],
    ),
    "attributes": (
        ["ctx.x, ctx.y = x, y", "return x * y"],
        ['"""Doc."""', "return grad * ctx.y, grad * ctx.x, None"],
    ),
    "output": (
        ["ctx.save_for_backward(y)", "out = x.exp() + y * y", "ctx.out = out", "return out"],
        ["(y,) = ctx.saved_tensors", "return grad * (ctx.out - y * y), 2 * y * grad, None"],
    ),
    "nothing saved": (
        ["ctx.save_for_backward()", "ctx.x = x", "return x * x + y"],
        ["return 2 * grad * ctx.x, grad, None"],
    ),
    "guarded factor": (
        ["return 4 * x + y"],
        ["dx = None", "if ctx.needs_input_grad[0]:", "    dx = grad", "return dx, grad, None"],
    ),
    "incoming": (["return 2 * x + 2 * y"], ["grad.mul_(2)  # twice", "return grad, grad, None"]),
    "saved": ([SAVE, "return x * y"], [UNPACK, "return y.mul_(grad), grad * x, None"]),
    "input": (["x.mul_(2)", "return x + y"], ["return 2 * grad, grad, None"]),
}


def source_of(name):
    forward, backward = ("\n        ".join(lines) for lines in BROKEN[name])
    return TEMPLATE.format(forward=forward, backward=backward)


def check(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)])


@pytest.mark.parametrize("name", BROKEN)
def test_the_fixed_function_is_clean_right_and_keeps_its_comments(name, tmp_path):
    path = tmp_path / "op.py"
    path.write_text(source_of(name))
    assert check(path).exit_code == 1
    assert check("--fix", "--unsafe-fixes", path).exit_code == 0
    fixed, namespace = path.read_text(), {}
    assert sorted(re.findall("# .*", fixed)) == sorted(re.findall("# .*", source_of(name)))
    exec(fixed, namespace)
    inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(namespace["Op"].apply, (*inputs, 1.7))


@pytest.mark.parametrize("name", sorted(BROKEN.keys() - {"none"}))
def test_a_fix_that_can_change_a_gradient_needs_the_flag(name, tmp_path):
    path = tmp_path / "op.py"
    path.write_text(source_of(name))
    assert (check("--fix", path).exit_code, path.read_text()) == (1, source_of(name))


SHORT = """\
import torch
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, {parameter}):
        {forward}
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
def use(x, learnt):
    return Op.apply(x, {argument})
"""
LAST_INPUTS = [
    ("p=None", "return 2 * x if p is None else 2 * x + p", "learnt", False),
    ("p=None", "return 2 * x if p is None else 2 * x + p", "None", False),
    ("p=1.0", "return 2 * x + p", "0.5", False),
    ("p", "ctx.p = p; return 2 * x + p", "learnt", False),
    ("p", "ctx.p = p; return 2 * x + ctx.p", "learnt", False),
    ("p", "return 2 * x + (p or 0)", "learnt", False),
    ("p", "return 2 * x.clone() + locals()['p']", "learnt", False),
    ("p", "return torch.add(2 * x, other=p)", "learnt", False),
    ("p: float", "return 2 * x + p", "learnt", False),
    ("p: 'float | torch.Tensor'", "return 2 * x + p", "1.0", False),
    ("p: int", "return 2 * x + p.abs()", "learnt", False),
    ("p: float", "return 2 * x + p", "0.5", True),
    ("p: int", "return 2 * x + p", "len(x)", True),
    ("p", "ctx.p = p; return 2 * x", "learnt", True),
    ("p", "return 2 * x + 1 if p else 2 * x", "learnt", True),
    ("p", "return 2 * x + (p > 0)", "learnt", True),
]


@pytest.mark.parametrize(("parameter", "forward", "argument", "is_safe"), LAST_INPUTS)
def test_a_safe_fix_leaves_every_gradient_right(parameter, forward, argument, is_safe, tmp_path):
    path, namespace = tmp_path / "op.py", {}
    source = SHORT.format(parameter=parameter, forward=forward, argument=argument)
    path.write_text(source)
    assert ("fixable with `--fix`" in check(path).stderr) == is_safe
    check("--fix", path)
    assert (path.read_text() != source) == is_safe
    check("--fix", "--unsafe-fixes", path)
    exec(path.read_text(), namespace)
    # Whatever this file passes, another may pass a tensor, unless the signature forbids it.
    call = namespace["use"] if is_safe and ":" in parameter else namespace["Op"].apply
    x, learnt = torch.ones(3).double().requires_grad_(), torch.tensor(0.7).double().requires_grad_()
    assert torch.autograd.gradcheck(call, (x, learnt), raise_exception=False) == is_safe


def test_none_is_safe_for_an_input_that_only_names_a_dimension(tmp_path):
    path = tmp_path / "op.py"
    forward = "return 2 * x + x.argmax(dim=p).sum()"
    path.write_text(SHORT.format(parameter="p", forward=forward, argument="0"))
    check("--fix", path)
    assert "return 2 * grad, None" in path.read_text()


@pytest.mark.parametrize(
    ("inputs", "returned", "has_fix"),
    [
        ("group, q, k, scale", "first, second, None", False),
        ("group: int, q, k, scale: int", "first, second, None", False),
        ("q, k, group, scale", "first, second, None", True),
    ],
)
def test_no_none_is_added_where_the_gradients_may_be_shifted(inputs, returned, has_fix, tmp_path):
    source = f"""import torch
from fused import kernel
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {inputs}):
        ctx.save_for_backward(q, k)
        return kernel(q, k, group, scale)
    @staticmethod
    def backward(ctx, grad):
        first, second = kernel(grad, *ctx.saved_tensors)
        return {returned}
"""
    (path := tmp_path / "op.py").write_text(source)
    assert check("--fix", "--unsafe-fixes", path).exit_code == (0 if has_fix else 1)
    assert (path.read_text() != source) == has_fix


def test_a_backward_that_a_subclass_shares_has_no_safe_fix(tmp_path):
    path = tmp_path / "op.py"
    source = SHORT.format(parameter="p: int", forward="return 2 * x", argument="1")
    source += "class Biased(Op):\n    @staticmethod\n    def forward(ctx, x, bias):\n"
    source += "        return 2 * x + bias\n"
    path.write_text(source)
    assert (check("--fix", path).exit_code, path.read_text()) == (1, source)


@pytest.mark.parametrize("code", sorted(FIXES.keys() - {"GL401"}))
def test_no_other_fix_is_safe(code, tmp_path):
    path = tmp_path / "op.py"
    example = re.search(r"```python\n(.*?)```", all_rules()[code].doc, re.DOTALL)[1]
    path.write_text(f"import torch\n{example}")
    findings = json.loads(check("--select", code, "--output-format", "json", path).stdout)[
        "findings"
    ]
    assert {finding["fix"]["safe"] for finding in findings} == {False}


def test_safe_and_unsafe_fixes_are_counted_apart(tmp_path):
    (tmp_path / "a.py").write_text(source_of("factor"))
    (tmp_path / "b.py").write_text(source_of("none"))
    assert "1 fixable with `--fix`, 1 more with `--unsafe-fixes`." in check(tmp_path).stderr
    assert "Fixed 1 finding. 1 fixable with `--fix --unsafe" in check("--fix", tmp_path).stderr


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "unterminated": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_form_of_the_file_survives(form, tmp_path):
    plain, other = tmp_path / "plain.py", tmp_path / "other.py"
    plain.write_text(source_of("attribute"))
    other.write_bytes(SAVED_AS[form](source_of("attribute")))
    other.chmod(0o755)
    assert check("--fix", "--unsafe-fixes", tmp_path).exit_code == 0
    assert other.read_bytes() == SAVED_AS[form](plain.read_text())
    assert stat.S_IMODE(other.stat().st_mode) == 0o755


def test_diff_changes_nothing(tmp_path):
    path = tmp_path / "op.py"
    path.write_text(source_of("factor"))
    result = check("--diff", "--unsafe-fixes", path)
    assert (result.exit_code, path.read_text()) == (1, source_of("factor"))
    assert "+        return grad * 4, grad, None  # one\n" in result.stdout


def test_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "op.py"
    path.write_text(source_of("factor"))
    monkeypatch.setattr(os, "replace", disk_full)
    result = check("--fix", "--unsafe-fixes", path)
    assert (result.exit_code, path.read_text()) == (2, source_of("factor"))
    assert "No space left" in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_fix_that_would_break_another_branch_is_not_applied(tmp_path):
    path = tmp_path / "op.py"
    source = TEMPLATE.format(
        forward="return 4 * x + y if alpha else 1.0 * x + y",
        backward="return grad, grad, None",
    )
    path.write_text(source)
    announced = check("--output-format", "json", path)
    assert [finding["fix"] for finding in json.loads(announced.stdout)["findings"]] == [None]
    assert "fixable" not in announced.stderr
    result = check("--fix", "--unsafe-fixes", path)
    assert (result.exit_code, path.read_text()) == (1, source)
    assert "fixable" not in result.stderr


KEPT_X, OF_X = "ctx.x = x", "return grad * y, grad * ctx.x, None"
UNFIXABLE = {
    "saved in a branch": (
        "GL2",
        [KEPT_X, "if alpha: ctx.save_for_backward(y)", "return x * x + y"],
        ["return 2 * grad * ctx.x, grad, None"],
    ),
    "rebound before the save": (
        "GL2",
        [KEPT_X, "x = x * y", "ctx.save_for_backward(y)", "return x"],
        ["(y,) = ctx.saved_tensors", OF_X],
    ),
    "read twice": (
        "GL2",
        [KEPT_X, "ctx.save_for_backward(y)", "return x * y"],
        ["(y,) = ctx.saved_tensors", "(y,) = ctx.saved_tensors", OF_X],
    ),
    "indexed": (
        "GL2",
        [KEPT_X, "ctx.save_for_backward(y)", "return x * y"],
        ["y = ctx.saved_tensors[0]", OF_X],
    ),
    "starred": (
        "GL2",
        [KEPT_X, "ctx.save_for_backward(y)", "return x * y"],
        ["*_, y = ctx.saved_tensors", OF_X],
    ),
    "unpacked in a branch": (
        "GL3",
        [SAVE, "return x * y"],
        ["with torch.no_grad():", f"    {UNPACK}", "return y.mul_(grad), grad * x, None"],
    ),
    "computed tuple": ("GL401", ["return x + y"], ["both = grad, grad", "return both"]),
    "irrational": (
        "GL101",
        ["ctx.alpha = alpha", "return 1.3579 * alpha * x + y"],
        ["return grad, grad, None"],
    ),
}


@pytest.mark.parametrize("name", UNFIXABLE)
def test_where_a_rewrite_could_go_wrong_the_finding_stays(name, tmp_path):
    code, *methods = UNFIXABLE[name]
    forward, backward = ("\n        ".join(lines) for lines in methods)
    path, source = tmp_path / "op.py", TEMPLATE.format(forward=forward, backward=backward)
    path.write_text(source)
    result = check("--select", code, "--fix", "--unsafe-fixes", path)
    assert (result.exit_code, path.read_text()) == (1, source)
    assert "GL001" not in result.stdout


def test_a_notebook_is_fixed_in_its_cell(tmp_path):
    def notebook(source):
        cell = {"cell_type": "code", "source": f"%time 1\n{source}".splitlines(keepends=True)}
        return json.dumps({"cells": [cell], "nbformat": 4}, indent=1, ensure_ascii=False) + "\n"

    path = tmp_path / "op.ipynb"
    path.write_text(notebook(source_of("factor")))
    assert check("--fix", "--unsafe-fixes", path).exit_code == 0
    assert path.read_text() == notebook(source_of("factor").replace("grad, grad", "grad * 4, grad"))


def test_every_fix_belongs_to_a_rule():
    assert FIXES.keys() <= all_rules().keys()


@pytest.mark.parametrize(
    ("output", "wrong", "right"),
    [
        ("2 * x", "-grad * 2", "grad * 2"),
        ("-2 * x", "grad * 2", "-grad * 2"),
        ("x / alpha", "grad * ctx.alpha", "grad / ctx.alpha"),
        ("4 * x", "grad", "grad * 4"),
    ],
)
def test_a_factor_is_written_as_a_person_would(output, wrong, right, tmp_path):
    def source(gradient):
        forward = f"ctx.alpha = alpha\n        return {output} + y"
        backward = f"return {gradient}, grad, None"
        return TEMPLATE.format(forward=forward, backward=backward) + "grad = None\n"

    path = tmp_path / "op.py"
    path.write_text(source(wrong))
    assert check("--fix", "--unsafe-fixes", path).exit_code == 0
    assert path.read_text() == source(right)
