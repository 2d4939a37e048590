"""Which modules are imported, under which names. Nothing here runs them."""

import os

import pytest
from click.testing import CliRunner

from gradlint.cli import main
from gradlint.discover.survey import survey
from gradlint.discover.targets import resolve


def surveyed(*texts, exclude=()):
    return {each.prefix: each for each in survey([resolve(text, exclude) for text in texts])}


@pytest.mark.parametrize(
    ("path", "others", "header", "module", "root"),
    [
        ("ops.py", [], "", "ops", "."),
        ("scripts/ops.py", [], "", "ops", "scripts"),
        ("pkg/sub/ops.py", ["pkg/__init__.py", "pkg/sub/__init__.py"], "", "pkg.sub.ops", "."),
        ("pkg/gap/ops.py", ["pkg/__init__.py"], "", "pkg.gap.ops", "."),
        ("pkg/__init__.py", [], "", "pkg", "."),
        ("src/pkg/ops.py", ["src/pkg/__init__.py"], "", "pkg.ops", "src"),
        ("src/ns/pkg/ops.py", ["src/ns/pkg/__init__.py"], "", "ns.pkg.ops", "src"),
        ("ns/ops.py", [], "from . import other", "ns.ops", "."),
        ("ns/deep/ops.py", [], "from ns.other import x", "ns.deep.ops", "."),
        ("mnist/ops.py", ["mnist/mnist.py"], "import mnist", "ops", "mnist"),
        ("v1.0/ops.py", ["v1.0/__init__.py"], "", "ops", "v1.0"),
        ("my-repo/pkg/ops.py", ["my-repo/pkg/__init__.py"], "", "pkg.ops", "my-repo"),
        (
            "my-repo/pkg/ops.py",
            ["my-repo/pkg/__init__.py", "my-repo/__init__.py"],
            "",
            "pkg.ops",
            "my-repo",
        ),
    ],
)
def test_a_file_is_imported_under_its_packages_name(project, path, others, header, module, root):
    project.write({path: header, **dict.fromkeys(others, "")})
    (source,) = resolve(path).sources
    assert (source.module, os.path.relpath(source.root)) == (module, root)


@pytest.mark.parametrize("target", ["pkg", "src", ".", "pkg.ops", "pkg.ops:F", "src/pkg/ops.py:F"])
def test_every_spelling_finds_the_module_in_a_src_layout(project, target):
    project.write(
        {"src/pkg/__init__.py": "raise SystemExit", "src/pkg/ops.py": project.function("F")}
    )
    assert list(surveyed(target)["pkg.ops"].expected) == ["pkg.ops.F"]


def test_a_namespace_package_has_all_its_portions(project, monkeypatch):
    project.write({"a/ns/one.py": project.function("F"), "b/ns/two.py": project.function("G")})
    for portion in "ab":
        monkeypatch.syspath_prepend(project.folder / portion)
    assert list(surveyed("ns")) == ["ns.one", "ns.two"]


def test_only_modules_that_make_functions_are_imported(project):
    factory = "def make():\n" + "".join(f"    {x}\n" for x in project.function("F").splitlines())
    project.write(
        {
            "ops.py": project.function("F"),
            "factory.py": factory,
            "child.py": "from ops import F\nclass G(F):\n    scale = 2",
            "made.py": "from factory import make\nG = make()",
            "typed.py": "import torch\nG = type('G', (torch.autograd.Function,), {})",
            "foreign.py": "import lib\nclass G(lib.Base):\n    def backward(ctx, g): return g",
            "caller.py": "from ops import F\nF.apply(1)",
            "guarded.py": "from factory import make\nif __name__ == '__main__':\n    make()",
            "namesake.py": "def make(): ...\nmake()",
            "trainer.py": "class T(Base):\n    def backward(self, loss): loss.backward()",
            "base.py": "import torch\nclass B(torch.autograd.Function):\n    def forward(ctx): 1",
            "broken.py": "from factory import make\nG = make(",
            "setup.py": "import setuptools\nsetuptools.setup()",
        }
    )
    assert set(surveyed(".")) == {"ops", "factory", "child", "made", "typed", "foreign"}


def test_a_program_is_imported_only_if_it_is_named(project):
    project.write({"pkg/__init__.py": "", "pkg/__main__.py": project.function("F")})
    assert "is a program" in surveyed("pkg")["pkg.__main__"].refusal
    assert surveyed("pkg/__main__.py")["pkg.__main__"].refusal is None


def test_files_of_one_name_get_keys_of_their_own(project):
    project.write({"a/model.py": project.function("F"), "b/model.py": project.function("F")})
    assert list(surveyed(".")) == ["a.model", "b.model"]


def test_exclusions_spare_what_is_named(project, monkeypatch):
    site = ".venv/lib/site-packages"
    files = ["old/a.py", "b.py", "c.py", f"{site}/lib/d.py", f"{site}/lib/old/e.py"]
    project.write(dict.fromkeys(files, project.function("F")))
    project.write({"gradlint.toml": 'exclude = ["old", ".venv"]'})
    monkeypatch.syspath_prepend(project.folder / site)
    assert list(surveyed(".", exclude=("c.py",))) == ["b"]
    assert list(surveyed("old/a.py")) == ["a"]
    assert list(surveyed("lib")) == ["lib.d"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Missing argument"),
        (["nope.py"], "there is no file or folder nope.py"),
        (["nope_at_all"], "`nope_at_all` is not a file or a folder, nor a module"),
        (["pkg.opz"], "`pkg` has no module `opz`; did you mean `ops`?"),
        (["pkg.ops.F"], "write `pkg.ops:F`"),
        (["pkg.ops:"], "is not a file, a folder, a module or `module:Name`"),
        ([""], "is not a file, a folder, a module or `module:Name`"),
        (["lib::op"], "give the module that registers the op"),
        (["loose:F"], "`loose` has no `__init__.py`, so it cannot define `F`"),
        (["notes.txt"], "it is not a `.py` file"),
        (["pkg", "--timeout", "nan"], "not a finite number"),
        (["pkg", "--output-format", "json"], "needs --output-file"),
        (["pkg", "-o", "pkg/ops.py"], "would overwrite the input"),
    ],
)
def test_bad_usage_is_named(project, words, message):
    project.write({"pkg/__init__.py": "", "pkg/ops.py": project.function("F"), "notes.txt": ""})
    project.write({"loose/ops.py": ""})
    result = CliRunner().invoke(main, ["test", *words])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_targets_without_functions_do_not_pass(project):
    project.write({"train.py": "raise SystemExit('must not run')"})
    result = CliRunner().invoke(main, ["test", "."])
    assert result.exit_code == 3
    assert result.stderr.endswith("so nothing was checked.\n")
