"""The gradient is wrong on inputs that `gradlint test` invented, which may be to blame.

Forward accepts much that no caller would pass: a matrix that is not symmetric, a shape that happens
to broadcast, a factorisation of some other matrix. Where backward is right on a well-known domain,
or the arguments must agree in a way that cannot be guessed, the Function is inconclusive.

The note holds a witness. If callers can pass what it passes, the fault is real. If they cannot,
paste the line that the note gives, and the Function is verified within that domain.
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
