import pytest

from gradlint.config import ConfigError, settings_for
from gradlint.config.intent import Comments


def directive(comment):
    return Comments(f"class F:  # gradlint: {comment}\n    pass\n").directives[0]


def configured(tmp_path, entry):
    (tmp_path / "gradlint.toml").write_text(f'[functions."a.F"]\n{entry}\n')
    return settings_for(str(tmp_path)).intent_for("a.F")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("domain[A]=symmetric (a covariance)", {"A": ("symmetric",)}),
        ("domain[A, B] = positive definite", dict.fromkeys("AB", ("positive-definite",))),
        ("rtol=1e-2, domain[A]=positive+symmetric", {"A": ("positive", "symmetric")}),
        ("domain[A]=positive, symmetric, no-replay", {"A": ("positive", "symmetric")}),
        (
            "domain[p]=normalized, domain[0]=upper_triangular, domain[p]=positive",
            {"p": ("normalised", "positive"), "0": ("upper-triangular",)},
        ),
    ],
)
def test_comment_declares_domains(comment, expected):
    assert dict(directive(comment).intent.domains) == expected


@pytest.mark.parametrize(
    ("comment", "problem"),
    [
        ("domain[A]=symetric", "`symmetric`"),
        ("domain[A]=positive+round", "unknown domain `round`"),
        ("domain=symmetric", "needs an input"),
        ("domain[]=symmetric", "needs an input"),
        ("domain[A]", "needs an input"),
    ],
)
def test_malformed_domain_is_named(comment, problem):
    assert problem in directive(comment).problem


def test_configuration_declares_domains_and_examples(tmp_path):
    intent = configured(
        tmp_path,
        'domain = { A = "symmetric", p = ["positive", "normalized"] }\n'
        'example = ["a.examples:small", "tests/inputs.py:large"]',
    )
    assert dict(intent.domains) == {"A": ("symmetric",), "p": ("positive", "normalised")}
    assert intent.examples == ("a.examples:small", f"{tmp_path / 'tests' / 'inputs.py'}:large")


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ('domain = "symmetric"', "must be a table such as"),
        ('domain = { A = "round" }', "unknown domain `round`"),
        ("domain = { A = 1 }", "must be a string or a list"),
        ('example = "a.examples"', "package.module:function"),
        ('example = "a/examples:small"', "package.module:function"),
        ("example = 3", "must be a string or a list"),
    ],
)
def test_bad_entry_is_named(tmp_path, entry, problem):
    with pytest.raises(ConfigError, match=problem):
        configured(tmp_path, entry)
