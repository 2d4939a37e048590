"""Words the first difference between two programs as one finding."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.core.findings import Finding, Related
from gradlint.core.names import quoted
from gradlint.output.text import counted
from gradlint.runtime.codes import gradient_differs, update_differs
from gradlint.runtime.compare.cause import Cause, Phase
from gradlint.runtime.compare.differences import Difference, Stage, common_factor


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{100 * share:,.0f}%"


def finding_of(differences: Sequence[Difference], cause: Cause) -> Finding:
    """`differences` are all those of one step and stage, significant or not."""
    significant = [each for each in differences if each.is_significant]
    names = list(dict.fromkeys(each.weight.name for each in significant))
    first = significant[0]
    visible = {each.weight.name for each in differences if each.size > each.limit}
    is_update = first.stage is Stage.UPDATE
    noun, rule = (
        ("update", update_differs.RULE) if is_update else ("gradient", gradient_differs.RULE)
    )
    subject = f"the {noun} of {quoted(names)}"
    if len(names) > 1 and visible.issubset(names) and first.size:
        subject = f"every {noun}"
    factor = common_factor(differences) or common_factor(significant)
    kind, predicate = _kind(significant, factor, cause)
    where = "" if cause.phase in (Phase.UPDATE, Phase.SET_UP) else f"in {cause.phase.value}, "
    notes = [*cause.related, (cause.reference_line, "the reference has this")]
    worst = max(significant, key=lambda each: each.share)
    return rule.finding(
        f"in step {first.step}, {subject} {predicate}: {where}{cause.detail}",
        subject=names[0],
        location=cause.line,
        related=[Related(line, text) for line, text in notes if line and line != cause.line],
        evidence={
            "step": first.step,
            "phase": cause.phase.name.lower(),
            "kind": kind,
            "factor": factor,
            "parameters": names,
            "difference": worst.share,
            "resolution": worst.resolution,
        },
        impact=rule.impact,
        help=rule.help,
    )


def _kind(significant: Sequence[Difference], factor: float | None, cause: Cause) -> tuple[str, str]:
    """A name for the kind of difference, and a predicate that states it."""
    if not all(each.is_finite for each in significant):
        return "not finite", "has NaN or Inf in other places than the reference's"
    if not any(each.own_size for each in significant):
        return "missing", "is missing"
    if not any(each.size for each in significant):
        return "extra", "is missing in the reference only"
    if factor and all(each.fits(-1) for each in significant):
        return "sign", "has the opposite sign"
    if factor:
        digits = 3 if abs(abs(factor) - 1) >= 0.01 else 6
        return "factor", f"is {float(f'{factor:.{digits}g}'):g} times the reference's"
    worst = max(significant, key=lambda each: each.share)
    size = f"by {'up to ' * (len(significant) > 1)}{percent(worst.share)}"
    limit = f"where rounding explains {percent(worst.resolution)}"
    if all(2 * each.differing_rows[0] <= each.differing_rows[1] for each in significant):
        some, every = worst.differing_rows
        return "rows", f"differs in {some} of {counted(every, 'row')} {size}, {limit}"
    if cause.loses_term:
        return "term", f"lacks a term, and so differs {size}"
    return "values", f"differs {size}, {limit}"
