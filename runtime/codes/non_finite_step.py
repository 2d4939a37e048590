"""Under `--watch`, a step is given a gradient that holds NaN or Inf.

Nothing is recorded while a run is only watched, so this names the step and the parameters, with the
flags that trace that step and find the op (GL517). Only the first such step is reported. A step
that a loss scaler skips does not count.

If the gradients had been growing, the help says since when, and in which layer first. The op is
then only where the numbers ran out, and the usual cause is a learning rate that is too high.

Each layer's gradient norm and update-to-weight ratio are measured in the first 100 watched steps,
in every 13th after that, and while the total norm is jumping. A jump's first step is measured after
clipping, which can also hide a jump.
"""

from gradlint.core.findings import Severity
from gradlint.results.growth import CURE
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL609",
    "non-finite-step",
    Severity.ERROR,
    __doc__,
    impact="the update spoils these weights for good",
    help=f"trace that step; if the gradients had been growing, {CURE}",
)
