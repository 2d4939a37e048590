"""Comments never change a finding, and a parameter's name never hides a fault."""

import ast
import io
import random
import shutil
import tokenize
from dataclasses import replace
from pathlib import Path

import pytest

from gradlint.catalog import STATIC_RULES, rule_modules
from gradlint.core.conventions import MODE_OPTIONS, Words
from gradlint.static import check_file

FIXTURES = Path(__file__).parents[2] / "fixtures" / "static"
SOURCES = {str(path.relative_to(FIXTURES)): path.read_text() for path in FIXTURES.rglob("*.py")}
for RULE in (module.RULE for module in rule_modules(STATIC_RULES)):
    if RULE.code >= "GL1":
        SOURCES[f"{RULE.code}.py"] = "import torch\n" + RULE.doc.split("```")[1].removeprefix(
            "python"
        )

CODE_IN_A_COMMENT = (
    "# pad x % 8; contiguous() create_graph=True is_grad_enabled autocast custom_fwd w.grad"
    " requires_grad_(False) retain_graph=True y.grad_fn.gain = setattr slope is None F.backward = "
    " loss.backward() no_grad num_programs k[g](x) global base nonlocal x locals() self.gain = 1"
)
MISLEADING = (
    "eps tol tiny mask target label dim axis weight bias training inplace pad steps".split()
)
# These rules report a disagreement between two names, which renaming takes away.
GO_BY_NAMES = ("GL004", "GL105", "GL202")


def findings(folder, name, source):
    shutil.copytree(FIXTURES / "project", folder / "project", dirs_exist_ok=True)
    (folder / name).write_text(source)
    return [
        replace(each, fix=each.fix and each.fix.title) for each in check_file(str(folder / name))
    ]


def rewritten(source, new_text):
    lines, previous, edits = source.splitlines(keepends=True), None, []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        edits.append((token, new_text(token, previous)))
        previous = token
    for token, text in reversed(edits):
        if text is not None:
            (row, start), (_, end) = token.start, token.end
            lines[row - 1] = lines[row - 1][:start] + text + lines[row - 1][end:]
    return "".join(lines)


def with_comments(source):
    def new_text(token, previous):
        if token.type == tokenize.COMMENT:
            return None if "gradlint:" in token.string else CODE_IN_A_COMMENT
        ends_line = token.type in (tokenize.NEWLINE, tokenize.NL) and token.string
        if ends_line and not (previous and previous.type == tokenize.COMMENT):
            return f"  {CODE_IN_A_COMMENT}\n"
        return None

    return rewritten(source, new_text)


def with_other_parameters(source, rng):
    nodes = list(ast.walk(ast.parse(source)))
    tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    # A keyword argument or a declaration reaches a parameter by its spelling.
    kept = {node.arg for node in nodes if isinstance(node, ast.keyword)} | {"ctx", "self", "cls"}
    declarations = " ".join(each.string for each in tokens if "gradlint:" in each.string)
    names = {node.arg for node in nodes if isinstance(node, ast.arg)} - kept
    new = {
        name: f"{rng.choice(MISLEADING)}_{number}"
        for number, name in enumerate(sorted(names))
        if f"[{name}]" not in declarations
    }
    return rewritten(
        source,
        lambda token, previous: (
            new.get(token.string) if previous and previous.string != "." else None
        ),
    )


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_neither_comments_nor_names_hide_a_finding(name, tmp_path):
    source = SOURCES[name]
    before = findings(tmp_path, name, source)
    assert findings(tmp_path, name, with_comments(source)) == before

    renamed = findings(tmp_path, name, with_other_parameters(source, random.Random(name)))
    failures = {(f.code, f.subject) for f in before if f.severity != "note"}
    lost = failures - {(f.code, f.subject) for f in renamed}
    assert not {each for each in lost if each[0] not in GO_BY_NAMES}


def test_conventions_match_whole_words():
    assert "use_fast" in Words("fast") and "useFastPath" in Words("fast")
    assert "breakfast" not in Words("fast") and "constrain" not in MODE_OPTIONS
    assert "torch.no_grad" in Words("no_grad") and "no_gradient" not in Words("no_grad")
