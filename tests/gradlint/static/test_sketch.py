"""A Function is called clean from its sketch, so a sketch must be what libcst parses."""

import ast
import contextlib
import dataclasses
from pathlib import Path

import libcst as cst
import pytest

from gradlint.static.source.module import NeedsLayout
from gradlint.static.source.project import Project

LAYOUT = {
    *("lpar", "rpar", "lbracket", "rbracket", "comma", "semicolon", "equal", "dot", "posonly_ind"),
    *("first_colon", "second_colon", "header", "footer", "indent", "leading_lines"),
    "lines_after_decorators",
}
ODD_SYNTAX = r'''
@(
    first
)
@decorate(1)
def odd(a, /, b: "int" = 0x1F, *c: int, d, e=1_0.5e3, **f) -> None:
    """One "quoted" \""" string."""
    "é" 'two'; b'\'', """a""" """b""", "" "", r"\"", f"{a!r:{b}}" "c", 1j, ..., ("é", "é", 2)
    if a: b; c
    elif not b and c and d or (e or f) or a: pass
    else:
        if a < b <= c is not None not in d: return
    x[(0, 1)], x[(0), (1)], x[0,], x[()], x[a:b, ::2, None], [*y, z] = g(k=1, *a, **f)(i for i in a)
    x: int
    {a: 1, **b}, [i for i, j in a if i if j for k in i], (i for i in a)
    x.y: int = -a ** +b @ ~c // 2 if a else (yield)
    x >>= a; del a, b; global G
    for i, *j in a, b:
        continue
    else:
        while (n := a): break
    with a as (b, c), d:
        raise a from b
    with (a, b): assert a, (
        "message"  # comment
        "more"
    )
    def inner(*, k=lambda x: {x: [i for i in x if i]}):
        from a import b as c
        return *a, b
'''


def fields(node):
    names = [field.name for field in dataclasses.fields(node)]
    return [name for name in names if name not in LAYOUT and "whitespace" not in name]


def without_layout(node):
    if isinstance(node, list | tuple):
        return [without_layout(each) for each in node]
    if not isinstance(node, cst.CSTNode):
        return node
    if isinstance(node, cst.FormattedString | cst.ConcatenatedString):
        return "text"
    return type(node).__name__, {name: without_layout(getattr(node, name)) for name in fields(node)}


def pairs(sketched, parsed):
    if isinstance(sketched, list | tuple):
        for each in zip(sketched, parsed, strict=True):
            yield from pairs(*each)
    elif isinstance(sketched, cst.CSTNode):
        yield sketched, parsed
        for name in () if isinstance(sketched, cst.FormattedString) else fields(sketched):
            yield from pairs(getattr(sketched, name), getattr(parsed, name))


def assert_alike(sketched, parsed):
    assert without_layout(sketched.node) == without_layout(parsed.node)
    for ours, theirs in pairs(sketched.node, parsed.node):
        with contextlib.suppress(NeedsLayout):
            assert sketched.locate(ours) == parsed.locate(theirs), theirs


def both_spans(text):
    project = Project()
    module = project.module_from("/m.py", text).module
    for outline in ast.walk(module.tree):
        if isinstance(outline, ast.FunctionDef):
            with project.sketching():
                sketched = module.span(outline)
            yield sketched, module.span(outline)


def test_odd_syntax_is_sketched_as_it_is_parsed():
    for sketched, parsed in both_spans(ODD_SYNTAX):
        assert_alike(sketched, parsed)
        with pytest.raises(NeedsLayout):
            sketched.locate(sketched.node)


def test_the_fixtures_are_sketched_as_they_are_parsed():
    paths = sorted((Path(__file__).parents[3] / "fixtures" / "static").glob("*.py"))
    assert paths
    for path in paths:
        for sketched, parsed in both_spans(path.read_text()):
            assert_alike(sketched, parsed)


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n    match x:\n        case 1: pass\n",
        "def f(x):\n    return (i async for i in x)\n",
        "def f(x):\n    return {" + "1, " * 2000 + "}\n",
    ],
    ids=["match", "async", "long"],
)
def test_rare_statements_are_left_to_the_parser(text):
    ((span, _),) = both_spans(text)
    assert span.locate(span.node).line == 1
