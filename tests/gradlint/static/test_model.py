"""What the model records, beyond what the rules show."""

import textwrap

import pytest

from gradlint.config.intent import Intent
from gradlint.static.events import Phase, Write
from gradlint.static.interpreter.explore import MAX_PATHS, build_model
from gradlint.static.source.discover import find_functions
from gradlint.static.source.project import Project
from gradlint.static.values import Sharing


def model(tmp_path, forward, backward):
    source = (
        "import torch\n"
        "import torch.distributed as dist\n"
        "def halve(t):\n"
        "    t.div_(2)\n"
        "class F(torch.autograd.Function):\n"
        f"    def forward(ctx, x, options):\n{textwrap.indent(forward, ' ' * 8)}\n"
        f"    def backward(ctx, grad):\n{textwrap.indent(backward, ' ' * 8)}\n"
    )
    (definition,) = find_functions(Project().module_from(str(tmp_path / "f.py"), source))
    return build_model(definition, Intent())


def test_writes_are_traced_through_aliases_and_helpers(tmp_path):
    backward = "g = grad.contiguous()\ndist.all_reduce(g)\nreturn g, None"
    (path,) = model(tmp_path, "halve(x.detach()[0])\nreturn x + 1", backward).paths
    (in_helper,), (collective,) = path.all(Write, Phase.FORWARD), path.all(Write, Phase.BACKWARD)
    assert (in_helper.target.input_index, in_helper.target.sharing) == (0, Sharing.VIEW)
    assert (in_helper.site.location.line, in_helper.origin.location.line) == (7, 4)
    assert collective.target.base is path.incoming[0]
    assert collective.target.sharing is Sharing.MAYBE


def test_a_method_and_a_function_give_the_same_term(tmp_path):
    (path,) = model(tmp_path, "return x.sin(), torch.sin(x)", "return grad, None").paths
    assert path.outputs.terms[0] is path.outputs.terms[1]


def test_many_branches_do_not_multiply(tmp_path):
    forward = "".join(f"if options[{i}]:\n    x = x + {i}\n" for i in range(60)) + "return x"
    function = model(tmp_path, forward, "return grad, None")
    assert len(function.paths) <= MAX_PATHS
    assert not function.is_exhaustive


@pytest.mark.parametrize(
    "forward",
    [
        "n = 7\n" + "n = n * n\n" * 80,
        "items = (x,)\n" + "items = items + items\n" * 80,
        "items = (x,)\n" + "items = (items, items)\n" * 80 + "ctx.items = items\n",
        "items = [x]\n" + "items.extend(items)\n" * 80,
        "items = (x,)\n" + "items = (*items, *items)\n" * 80,
        "for i in range(10**12):\n    x = x + i\n",
        "".join(" " * i + "for _ in range(20):\n" for i in range(12)) + " " * 12 + "pass\n",
        "def again(t):\n    return again(t) + again(t)\nx = again(x)\n",
    ],
    ids=["number", "sum", "nesting", "extend", "stars", "range", "loops", "recursion"],
)
def test_growth_is_bounded(tmp_path, forward):
    assert model(tmp_path, forward + "return x", "return grad, None").paths
