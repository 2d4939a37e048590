"""The examples in each rule's explanation are real: gradlint and torch agree with them."""

import inspect
import re

import pytest

from gradlint.catalog import STATIC_RULES, all_rules, rule_modules
from gradlint.core.findings import Severity
from gradlint.static import check_file

RULES = [module.RULE for module in rule_modules(STATIC_RULES)]
FUNCTION_RULES = [rule for rule in RULES if not rule.code.startswith("GL0")]


def example(rule, heading):
    return "import torch\n" + re.search(rf"{heading}:\n\n```python\n(.*?)```", rule.doc, re.S)[1]


def findings(tmp_path, source, opt_in=False):
    (tmp_path / "example.py").write_text(source)
    (tmp_path / "gradlint.toml").write_text('select = ["ALL"]' if opt_in else "")
    return check_file(str(tmp_path / "example.py"))


def code_of(rule):
    return rule.code


def gradcheck(source, twice=False):
    """Checks the example's `run` if it has one, and else its Function."""
    torch = pytest.importorskip("torch")
    namespace = {"divide_kernel": torch.div}
    exec(source, namespace)
    (function,) = (value for value in namespace.values() if isinstance(value, type))
    code = inspect.unwrap(namespace.get("run", function.forward)).__code__
    inputs = [
        2.0
        if name == "gain" and "ctx.gain" in source
        else torch.linspace(0.5 + i, 2, 3).double().requires_grad_()
        for i, name in enumerate(code.co_varnames[: code.co_argcount])
        if name not in ("ctx", "self")
    ]

    def on_copies(*args):
        copies = [each.clone() if torch.is_tensor(each) else each for each in args]
        return namespace.get("run", function.apply)(*copies)

    if twice:
        torch.autograd.gradgradcheck(on_copies, inputs)
    else:
        torch.autograd.gradcheck(on_copies, inputs, check_forward_ad="def jvp" in source)


@pytest.mark.parametrize("rule", RULES, ids=code_of)
def test_bad_example_gets_only_its_own_finding(rule, tmp_path):
    found = findings(tmp_path, example(rule, "Bad"), rule.opt_in)
    assert {each.code for each in found} == {rule.code}


@pytest.mark.parametrize("rule", RULES, ids=code_of)
def test_good_example_is_clean(rule, tmp_path):
    assert findings(tmp_path, example(rule, "Good"), rule.opt_in) == []


@pytest.mark.parametrize("rule", FUNCTION_RULES, ids=code_of)
def test_torch_confirms_each_error(rule, tmp_path):
    bad = example(rule, "Bad")
    if rule.name == "differentiates-own-output":
        # It would never return, so backward refuses to be entered twice.
        guard = "assert not hasattr(ctx, 'seen'); ctx.seen = True; x, y = ctx.saved_tensors"
        with pytest.raises(AssertionError):
            gradcheck(bad.replace("x, y = ctx.saved_tensors", guard))
    elif any(each.severity is Severity.ERROR for each in findings(tmp_path, bad)):
        with pytest.raises((RuntimeError, ValueError, AttributeError, NameError, TypeError)):
            gradcheck(bad)
    # An example with a kernel needs a GPU or an extension to run.
    if not re.search("surrogate|import triton|import fused", example(rule, "Good")):
        gradcheck(example(rule, "Good"))


@pytest.mark.parametrize("code", ["GL107", "GL108"])
def test_torch_confirms_the_wrong_second_derivative(code):
    rule = all_rules()[code]
    bad, good = (example(rule, heading).partition("def run")[0] for heading in ("Bad", "Good"))
    gradcheck(bad)
    gradcheck(good, twice=True)
    with pytest.raises(RuntimeError):
        gradcheck(bad, twice=True)


def test_codes_and_names_are_unique_and_summaries_are_one_sentence():
    assert len({rule.code for rule in RULES}) == len(RULES)
    assert len({rule.name for rule in all_rules().values()}) == len(all_rules())
    assert all(rule.summary.endswith(".") for rule in RULES)
