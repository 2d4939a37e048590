import pytest

from gradlint import config
from gradlint.report import GradientError

SHARPEN = """
class Sharpen(torch.autograd.Function):{comment}
    @staticmethod
    def forward(ctx, scores):
        ctx.slope = scores.cos()
        return scores.sin() * 100

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope

x = torch.randn(3, requires_grad=True)
Sharpen.apply(x).sum().backward()
"""


@pytest.mark.parametrize(
    ("comment", "status", "codes"),
    [
        ("", "failed", ["GL501"]),
        ("scale=1e-2", "surrogate", []),
        ("scale=1e-3", "failed", ["GL501"]),
        ("surrogate", "surrogate", []),
        ("rtol=0.5", "failed", ["GL501"]),
        ("rtol=0.995", "surrogate", []),
        ("no-replay", "skipped", []),
        ("ignore[GL501]", "failed", []),
    ],
)
def test_comments_on_the_class(comment, status, codes, trace_source):
    report = trace_source(SHARPEN.format(comment=comment and f"  # gradlint: {comment}"))
    assert [finding.code for finding in report.findings] == codes
    assert report.summary[status] == 1


def test_a_declared_scale_that_is_no_longer_true_fails(trace_source):
    source = SHARPEN.format(comment="  # gradlint: scale=1e-2").replace(" * 100", "")
    assert "`scale=0.01` is declared" in trace_source(source).findings[0].message


def test_the_configuration_declares_by_qualified_name(trace_source, tmp_path, monkeypatch):
    (tmp_path / "gradlint.toml").write_text('[functions."__main__.Sharpen"]\nscale = 1e-2\n')
    monkeypatch.chdir(tmp_path)
    config.refresh()
    assert trace_source(SHARPEN.format(comment="")).findings == []


def test_the_report_names_input_and_lines_and_raises(trace_source):
    report = trace_source(SHARPEN.format(comment=""))
    (finding,) = report.to_dict()["findings"]
    assert finding["message"] == "backward returns 0.01 times the true gradient of `scores`"
    assert (finding["subject"], finding["line"]) == ("Sharpen", 10)
    assert 13 in [related["line"] for related in finding["related"]]
    with pytest.raises(GradientError, match="GL501"):
        report.raise_for_findings()


def test_ignore_drops_the_finding(trace_source):
    assert trace_source(SHARPEN.format(comment=""), ignore=["GL501"]).findings == []
