import re

from gradlint.catalog import all_rules
from gradlint.config import Settings
from gradlint.static.checker import Checker
from gradlint.static.derive import memo


def test_remembering_changes_no_finding(monkeypatch, tmp_path):
    docs = [rule.doc for code, rule in all_rules().items() if code.startswith("GL1")]
    examples = [code for doc in docs for code in re.findall(r"```python\n(.*?)```", doc, re.S)]

    def findings(padding):
        sources = [f"import torch\n{padding}{example}".encode() for example in examples]
        return [Checker().check(str(tmp_path / "a.py"), Settings(), s).findings for s in sources]

    monkeypatch.setattr(memo.VERDICTS, "capacity", 0)
    expected = findings("\n\n")
    assert {"GL101", "GL102", "GL103", "GL105"} <= {f.code for each in expected for f in each}
    monkeypatch.setattr(memo.VERDICTS, "capacity", 1000)
    monkeypatch.setattr(memo.DERIVATIVES, "capacity", 1000)
    findings("")
    assert findings("\n\n") == expected


def test_the_least_recently_used_result_is_dropped():
    store, computed = memo.Memo(capacity=2), []
    for key in "abacab":
        store.recall(lambda key=key: key, lambda key=key: computed.append(key))
    assert computed == list("abcb")
