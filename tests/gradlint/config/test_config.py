import re

import pytest

from gradlint.catalog import all_rules
from gradlint.config import ConfigError, Settings, refresh, settings_for
from gradlint.config.intent import Intent


def load(folder, text):
    (folder / "gradlint.toml").write_text(text)
    refresh()
    return settings_for(str(folder / "a.py"))


def test_the_nearest_file_with_a_table_wins(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "pyproject.toml").write_text("[tool.other]\n")
    (tmp_path / "pyproject.toml").write_text('[tool.gradlint]\nfail-on = "note"\n')
    assert settings_for(str(tmp_path / "inner" / "a.py")).fail_on == "note"


@pytest.mark.parametrize(
    ("text", "explanation"),
    [
        ("selct = []", "did you mean `select`?"),
        ('select = "GL101"', "must be a list of strings"),
        ('ignore = ["GL999"]', "unknown rule `GL999`"),
        ('fail-on = "fatal"', "`fail-on` must be"),
        ('[functions."a.B"]\nscale = "2"', "must be a number"),
        ("[functions.a.B]\nscale = 2", "needs quotes"),
        ('[functions."a.B"]\nrtol = 0', "must be positive"),
        ('[functions."a.B"]\nsurrogate = "yes"', "must be true or false, not 'yes'"),
        ("functions = 3", "`functions` must be a table, not 3"),
        ("select = [", "gradlint.toml"),
    ],
)
def test_mistakes_are_explained(tmp_path, text, explanation):
    with pytest.raises(ConfigError, match=re.escape(explanation)):
        load(tmp_path, text)


def test_the_more_specific_selector_wins():
    settings = Settings().overridden(["GL1", "GL201"], ["GL2", "wrong-derivative"])
    enabled = [code for code, rule in all_rules().items() if settings.enables(rule, None)]
    assert {"GL101", "GL201"} <= set(enabled)
    assert not {"GL102", "GL202", "GL401"} & set(enabled)


def test_per_file_ignores_and_function_tables(tmp_path):
    text = '[per-file-ignores]\n"tests/*" = ["GL1"]\n[functions."a.B"]\nsurrogate = true\n'
    settings, rule = load(tmp_path, text), all_rules()["GL101"]
    assert not settings.enables(rule, str(tmp_path / "tests" / "a.py"))
    assert settings.enables(rule, str(tmp_path / "a.py"))
    assert settings.intent_for("a.B") == Intent(surrogate=True)
