import pytest

from gradlint.config.intent import Comments, Intent

DECLARATION = "# gradlint: scale=1e-4, no-replay because of the kernel"


@pytest.mark.parametrize(
    "source",
    [
        "x = 1\n@d\nclass A(F):  {}\n    pass\n",
        "x = 1\n@d  {}\nclass A(F):\n    pass\n",
        "{}\n@d\nclass A(F):\n    pass\n",
        "x = 1\n@d\nclass A(F):\n    {}\n    pass\n",
        "x = 1\n@d\nclass A(\n    F\n):  {}\n    pass\n",
    ],
)
def test_a_declaration_belongs_to_its_class_only(source):
    comments = Comments(source.format(DECLARATION) + "class B(F):\n    pass\n")
    assert comments.intent_at(3) == Intent(scale=1e-4, no_replay=True)
    assert comments.intent_at(source.count("\n") + 1) == Intent()


def test_ignore_covers_its_statement_or_the_body_of_a_definition():
    comments = Comments(
        "def f():  # gradlint: ignore[GL101]\n"
        "    a = 1\n"
        "b = (\n"
        "    2)  # noqa: E501, GL201\n"
        "c = '# gradlint: ignore[GL101]'\n"
    )
    assert [line for line in range(1, 6) if comments.ignores("GL101", line)] == [1, 2]
    assert [line for line in range(1, 6) if comments.ignores("GL201", line)] == [3, 4]


@pytest.mark.parametrize(
    "text",
    ["", "surogate", "scale", "scale=nan", "rtol=0", "ignore", "ignore[GL999]", "surrogate=1"],
)
def test_malformed_directives_say_why(text):
    (directive,) = Comments(f"x = 1  # gradlint: {text}\n").directives
    assert directive.problem
    assert directive.intent == Intent()
