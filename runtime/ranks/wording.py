"""Names the usual cause of a gradient that is wrong across ranks."""

from __future__ import annotations

from gradlint.runtime.codes import gradient_overwritten, incorrect_gradient
from gradlint.runtime.evidence import Fault
from gradlint.runtime.ranks.conventions import ConventionReading

OVERWRITTEN = Fault(
    gradient_overwritten.RULE,
    "backward writes into its incoming gradient, which another branch has yet to read",
)
_CAUSES = {
    "unsummed": (
        "is not summed over the {size} ranks: forward communicates and backward does not, so what "
        "the other ranks' losses owe to it is lost",
        "mirror forward's collective; for a gather, all-reduce the gradient before taking a slice",
    ),
    "too small": (
        "is 1/{size} of the true one, a factor of the world size: it is averaged over the ranks "
        "where it must be summed",
        "sum over the ranks, and do not divide by their number",
    ),
    "too large": (
        "is {size} times the true one, a factor of the world size: it is summed over the ranks "
        "once too often, or forward's average is missing",
        "do not sum a gradient that each rank already holds whole, and divide where forward does",
    ),
    "not replicated": (
        "is summed over the ranks as if they held copies of that input, but their values differ",
        "give every rank the same input, with the same seed for dropout, or do not sum",
    ),
    "other": (
        "is not the derivative of forward across the {size} ranks, under either the data-parallel "
        "or the tensor-parallel convention",
        "send each gradient back the way that its value came: same ranks, order, axis and group",
    ),
}


def wrong(cause: str, name: str, index: int | None, size: int) -> Fault:
    words, cure = _CAUSES[cause]
    message = f"the gradient for `{name}` {words.format(size=size)}"
    evidence = {"input": name, "cause": cause, "group_size": size}
    return Fault(incorrect_gradient.RULE, message, evidence, help=cure, input_index=index)


def contradiction(reading: ConventionReading, index: int | None, size: int) -> Fault:
    return wrong("too large" if reading.sums_output else "too small", reading.name, index, size)
