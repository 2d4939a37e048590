"""The gradient is wrong on inputs that `gradlint test` invented, which may be to blame.

Forward accepts much that no caller would pass: a matrix that is not symmetric, repeated indices, a
shape that happens to broadcast, a factorisation of some other matrix. So a mismatch on invented
inputs fails only if nothing of that kind explains it.

Where a restriction makes the gradient right, the note names it, and the Function is verified
within it. Where the arguments must agree in a way that cannot be guessed, it is inconclusive. If
callers can pass what the note's witness passes, the fault is real.
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL530",
    "unstated-precondition",
    Severity.NOTE,
    __doc__,
    impact="a caller that passes such inputs gets a wrong gradient, and no error",
    help="check the inputs in forward, or give the Function an `example` in the configuration",
)
