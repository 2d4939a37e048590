"""Every threshold that a verdict depends on, with its reason. All are relative."""

from __future__ import annotations

import torch

RESOLUTION = 0.05
"""What `verified` promises: a larger error, in the whole input or at an edge, would have shown."""

# Differences

NOISE_MARGIN = 3
"""Noise is estimated from few samples, so a gap must be this many times as large."""
SLACK = {torch.float64: 1e-5, torch.float32: 1e-4}
"""What a correct backward may be off by: its own rounding, and constants given to six digits."""
MIN_COMPARED = 0.5
"""With fewer of its outputs clear of kinks, a point proves nothing."""
MOSTLY_COMPARED = 0.9
"""With fewer clear, a fault could hide among the rest, so a generic point is tried too."""
QUICK_SLACK = 1e-7
"""A single projection can be small by chance, so it must agree far more closely than several."""
QUICK_RESOLUTION = 1 / 300
"""An input that a joint projection resolves more coarsely is measured by itself."""
NEGLIGIBLE_SLOPE = 1e-8
"""Float64 differences cannot tell a slope below this share of the outputs' size from zero."""
FLOAT64_DUST = 1e-12
"""What terms that should cancel leave in a claim, as a share of the step, where no output moved."""
MASK = 1e8
"""Larger values stand for minus infinity. No change to them shows, so they are left alone."""

# Line integrals

LINE_GAP = 0.02
"""The gap that passes. Six projections show an error of 5% as more than this, 99 times in 100."""
LINE_ROUNDING = 0.015
"""A line is lengthened until rounding can have falsified its change by no more than this."""
FINEST_LINE = 5e-3
"""No finer resolution is claimed for a line: one with a smaller gap was not refined."""
NEAR = 4
"""In the elements' own sizes. On longer lines, the gap that fails grows with the length, since a
backward that recomputes from rounded values loses accuracy as they grow."""
FAR_GAP = 0.25
"""The gap that fails on the longest lines."""
JUMP = 0.1
"""An output that jumps by more than this share of its change is left out."""
FOURTH_DIFFERENCE_ULPS = 6
"""What rounding alone makes of a fourth difference: eight at worst, and seldom over six."""
LARGEST_ROUNDING = 2**-6
"""Two units in bfloat16's last place. Anything larger that looks like noise is meant, or wrong."""
FAINT = 0.05
"""An edge with less than this share of the input's typical gradient has next to no effect."""
WIDE_RANGE = 8
"""Outputs whose mean slope is this many times their median hide the small ones among them."""

# The real gradient as the probe

DIRECT_FLOAT32 = 4e-6
"""What float32 rounding leaves of a projection of the gradient that really flowed."""
DIRECT_FLOAT64 = 1e-6
"""What a float64 difference over a step of 2**-24 leaves of one."""
DIRECT_RESOLUTION = 1e-2
"""If any input is resolved more coarsely, the call gets the full check."""

# Two runs of the same code

ROUNDING_ULPS = 4
"""Units in the last place by which two correct ways to compute a result may differ."""
LEAST_ROUNDING = 1e-4
"""Long sums in float32 drift much further than a few units in the last place."""
BETWEEN_RUNS = 4
"""Times that rounding, before two runs count as different: kernels may sum in any order."""
NARROW_DRIFT = 2e-3
"""A real gradient this close to the float64 one needs no check in its own dtype."""
STALE_BEYOND_DOUBT = 1e-2
"""A custom backward whose real result is further from its replay's has read changed state."""
DUST = 1e-6
"""A gradient below this share of the call's largest has cancelled, as a bias's before a norm."""
SMALL_GRADIENT = 1e-3
"""The error of a gradient below this share of the call's largest is measured against that share."""

# Gaps that are excused

APPROXIMATE = 1e-3
"""A diffuse gap below this is an approximation, as of `erf`, and no wrong formula."""
SOLVER = 1e-2
"""The same for a forward that iterates until it has converged."""
LOOSE_SOLVER = 0.1
"""The same for a solver whose gap closes when its own tolerance is tightened."""
ROUNDED_CONSTANT = 5e-5
"""What a constant given to five digits, such as 1.1284, may be off by."""
DIFFUSE = 20
"""A gap is diffuse if no single element is off by more than this many times as much."""
LARGEST_GUARD = 1e-2
"""A smaller constant that is added or clamped to is a guard against zero."""
SAME_SLOPE = 0.02
"""Slopes this close count as equal, when the shape of a surrogate is told."""
MOSTLY_FLAT = 0.6
"""A forward with less than this share of the claimed slope may be a step function."""
UPHILL = 0.4
"""An estimator's alignment. Usual ones reach 0.7, and a transposed 8 x 8 weight about 0.1."""
NEARLY_PARALLEL = 0.75
"""The alignment of a gradient that uses a weight where forward used its sign is 0.8."""
STANDARD_ERRORS = 4
"""The mean of an unbiased sampler is further off less than once in 10,000 tries."""
LEAST_JUMP = {torch.float64: (2**-9, 1e-9), torch.float32: (LARGEST_ROUNDING, 1e-5)}
"""The smallest jump that counts, as a share of an output. A smaller one may be the rounding of
TF32, or of bfloat16 behind float32. The second number is for a forward that is seen to round, where
a jump need only exceed the dtype's own noise."""
SCALED_UP = 1.75
"""Times the unrounded slope. A smoothed rounding has that slope on average, within its noise."""

# Against a reference

REFERENCE_MARGIN = 2.5
"""Times the reference's own error: a kernel may round a dozen times where that rounds once."""
LEAST_REFERENCE_ERROR = {torch.float64: 1e-10, torch.float32: 4e-6}
"""Sums in another order, and fast intrinsics, cost these dtypes more than one rounding."""
GATHERED = 0.25
"""The most rounding that may gather in one element, as a share of its row's largest gradient."""
COARSEST_REFERENCE = 0.5
"""With a larger allowance, agreeing with the reference shows nothing."""
