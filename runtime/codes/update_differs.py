"""Under `gradlint compare`, the same gradient leads to another update than in the reference.

An update is all that happens to a weight between one step's backward and the next's: the
optimiser's step, its schedule, and any decay or clamping by hand. A fault in an optimiser's state
first shows in the second step.

```console
$ gradlint compare "train.py" "train.py --fused-optimiser"
error[GL702]: in step 2, the update of every parameter differs from the reference's by up to 48%
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL702",
    "update-differs",
    Severity.ERROR,
    __doc__,
    impact="the two programs do not train the same model",
    help="compare the optimisers' settings and state, and what the loop writes to the weights",
)
