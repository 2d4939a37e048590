"""The findings that a test may mean to have."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.core.findings import Finding
from gradlint.runtime.codes.non_finite_gradient import RETURNED

_AUTOGRAD_ERRORS = ("GL507", "GL512", "GL513")
_BACKWARD_RAISES = "GL504"
_LOOP_FAULTS = ("GL60", "GL63")
_TORCH_REFUSES = "once_differentiable"
"""A word of torch's own error."""
_EXPLICIT_CUTS = ("detach", "no_grad")


def may_be_the_point(finding: Finding, others: Sequence[Finding], *, has_trained: bool) -> bool:
    """Tests provoke errors, cut graphs to see that a gradient stays away, and run odd loops."""
    if was_raised(finding) or was_returned(finding) or finding.code.startswith(_LOOP_FAULTS):
        return True
    if finding.evidence.get("once_differentiable"):
        # No second derivative was lost in silence, if autograd went on to refuse it.
        refusals = [
            each for each in others if _TORCH_REFUSES in str(each.evidence.get("exception"))
        ]
        return finding.subject in {refusal.subject for refusal in refusals}
    cut = finding.evidence.get("cut")
    return cut is not None and (cut in _EXPLICIT_CUTS or not has_trained)


def was_raised(finding: Finding) -> bool:
    """Whether it explains an exception, which fails the test by itself unless it is expected."""
    is_autograd_error = finding.code in _AUTOGRAD_ERRORS and "exception" in finding.evidence
    return is_autograd_error or finding.code == _BACKWARD_RAISES


def was_returned(finding: Finding) -> bool:
    """Whether it explains a NaN or Inf that the test asked `autograd.grad` for, and can see."""
    return RETURNED in finding.evidence
