"""Kinds of torch op, by name, for both passes. In-place variants add an underscore."""

from __future__ import annotations

_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "multiply": "mul",
    "negative": "neg",
    "special_round": "round",
    "subtract": "sub",
    "true_divide": "div",
    **{f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
}

ROUNDING = frozenset({"round", "floor", "ceil", "trunc", "fix"})
"""To a whole number."""
STEPS = ROUNDING | {"sign", "sgn"}
"""Functions of one argument that are constant between their jumps."""
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip"})
EXTREMES = frozenset({"maximum", "minimum", "max", "min"})
"""With a constant as their second argument, these clamp too."""
KEEP_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_"})
"""Spelt as in-place ops, though they write no element."""
WRITING_COLLECTIVES = frozenset(
    """all_reduce broadcast reduce recv irecv all_gather all_gather_into_tensor reduce_scatter
    reduce_scatter_tensor all_to_all_single scatter all_gather_single reduce_scatter_single
    all_to_all""".split()
)
"""In `torch.distributed`, these write their first argument."""

READ_ONE_TRIANGLE = frozenset(
    "linalg_eigh linalg_eigvalsh linalg_cholesky linalg_cholesky_ex cholesky".split()
)
"""Ops that read one triangle of their matrix, and take the matrix to be symmetric."""


def canonical(name: str) -> str:
    """torch's main name for an op that has several: `clip_` is `clamp_`."""
    stem = name.removesuffix("_")
    return _ALIASES.get(stem, stem) + name[len(stem) :]
