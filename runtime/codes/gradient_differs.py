"""Under `gradlint compare`, a step's gradient differs from the reference's by more than rounding.

Both programs had the same weights, data and random numbers. The finding is at the candidate's
line where the two first part: in forward, in backward, or between backward and the step. A factor
on every gradient is easy to miss, since Adam hides it from the weights.

```console
$ gradlint compare "train.py" "train.py --accumulate 4"
error[GL701]: in step 1, every gradient is 4 times the reference's
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL701",
    "gradient-differs",
    Severity.ERROR,
    __doc__,
    impact="the two programs do not train the same model",
    help="mend this line, and compare again: a later difference may be hidden behind it",
)
