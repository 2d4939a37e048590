"""Is the formula right? Cheap while things agree, and thorough when they do not."""

from __future__ import annotations

import dataclasses
import functools

import torch

from gradlint.runtime.internals.dtypes import is_narrow
from gradlint.runtime.numerics import regions, tolerances
from gradlint.runtime.numerics.descent import lowered
from gradlint.runtime.numerics.differentiable import Differentiable
from gradlint.runtime.numerics.judgement import Agreement, Judgement
from gradlint.runtime.numerics.line_integral import judge_region
from gradlint.runtime.numerics.step_search import agree_quickly, judge_by_small_steps

_MAX_SEPARATE_INPUTS = 8


def check_formula(function: Differentiable, *, thorough: bool) -> list[Judgement]:
    """One judgement for each input, or for each group of inputs that agree."""
    indices = [index for index, point in function.points.items() if point.numel()]
    if not indices or not sum(function.output_sizes()):
        return []
    judgements = []
    is_wide = function.precision is torch.float64
    if is_wide and (not thorough or len(indices) > _MAX_SEPARATE_INPUTS):
        agreed = agree_quickly(function, indices)
        judgements += [agreed] if agreed else []
        indices = [index for index in indices if not agreed or index not in agreed.indices]
    for index in indices:
        is_worth_a_try = judgements and is_wide and not thorough
        agreed = agree_quickly(function, [index]) if is_worth_a_try else None
        judgements.append(agreed or judge(function, index, thorough=thorough))
    return judgements


def judge_throughout(function: Differentiable) -> list[Judgement]:
    """Stops at the first input that fails to agree: a region has hundreds."""
    indices = [index for index, point in function.points.items() if point.numel()]
    agreed = agree_quickly(function, indices) if function.precision is torch.float64 else None
    judgements = [agreed] if agreed else []
    for index in indices:
        if not (agreed and index in agreed.indices):
            judgements.append(judge(function, index, thorough=False))
            if not judgements[-1].holds:
                break
    return judgements


def judge(function: Differentiable, index: int, *, thorough: bool = True) -> Judgement:
    """`thorough` adds the input's edges, and the incoming gradients that random ones miss."""
    if is_narrow(function.precision):
        return judge_by_lines(function, index, thorough=thorough)
    judgement = judge_by_small_steps(function, index)
    if judgement.doubt and function.may_hide_rounding:
        by_lines = judge_by_lines(function, index, thorough=thorough)
        return judgement if by_lines.doubt else by_lines
    return (
        look_closer(judgement) if thorough and judgement.result is Agreement.AGREES else judgement
    )


def judge_by_lines(function: Differentiable, index: int, *, thorough: bool) -> Judgement:
    parts = [judge_region(function, index, each) for each in regions.wholes(function, index)]
    judgement = max(parts, key=_gravity)
    if judgement.result is Agreement.DISAGREES:
        is_plain = (
            judgement.factor is not None and sum(function.output_sizes()) >= regions.FEW_OUTPUTS
        )
        return _located(judgement) if thorough and not is_plain else judgement
    is_worth_it = thorough and judgement.result is not Agreement.BOTH_ZERO
    return look_closer(judgement) if is_worth_it else judgement


def look_closer(whole: Judgement) -> Judgement:
    """What the parts of an input show that the whole of it did not."""
    function, (index,) = whole.function, whole.indices
    found, low = [whole], functools.cache(lambda: lowered(function, index))
    for region in regions.parts(function, index, whole):
        part = judge_region(function, index, region)
        if part.doubt and region.is_promised and sum(function.output_sizes()) < regions.FEW_OUTPUTS:
            # Down there a forward may rest on its guards, so only a missing gradient fails.
            again = judge_region(low(), index, region)
            is_lost = region.is_faint and again.result is Agreement.DISAGREES
            part = again if again.result is Agreement.AGREES or is_lost else part
        if part.result is Agreement.DISAGREES:
            return dataclasses.replace(part, factor=None)
        # Where backward claims nothing and forward hardly moves, there is nothing to resolve.
        is_void = region.is_faint and part.result is Agreement.NOISY
        if region.is_promised and not is_void:
            found.append(part)
    if whole.result is Agreement.DISAGREES:
        return whole
    worst = max(found, key=_gravity)
    return dataclasses.replace(whole, resolutions=worst.resolutions) if worst.holds else worst


def _gravity(judgement: Judgement) -> tuple[bool, bool, float]:
    resolution = max(judgement.resolutions.values(), default=0.0)
    return judgement.result is Agreement.DISAGREES, judgement.doubt is not None, resolution


def _located(whole: Judgement) -> Judgement:
    """The edge in which a fault lies, if it lies in one; a constant factor is in all of them."""
    function, (index,) = whole.function, whole.indices
    assert whole.comparison is not None
    worst, gap, factor = whole, 2 * whole.comparison.relative_gap, whole.factor
    for region in regions.edges(function, index):
        part = judge_region(function, index, region)
        if part.comparison is None or part.doubt or (region.is_faint and part.holds):
            continue
        fit = part.comparison.gap_of(part.comparison.claimed, factor or 0.0)
        if factor is not None and fit > tolerances.RESOLUTION * abs(factor) * part.comparison.size:
            factor = None
        if part.result is Agreement.DISAGREES and part.comparison.relative_gap > gap:
            worst, gap = part, part.comparison.relative_gap
    return dataclasses.replace(worst, factor=factor if worst is whole else None)
