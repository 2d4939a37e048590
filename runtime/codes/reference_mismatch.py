"""An output or a gradient differs from that of the reference given to `gradlint.verify`.

The reference is run in float64. The call may differ from it by a small multiple of the error that
the reference itself makes in the call's dtype: in the whole tensor, and in each row, column and
element. Finite differences cannot find this fault when backward is right for a wrong forward.

```pycon
>>> gradlint.verify(FusedSoftmax, x, reference=lambda x: x.softmax(-1))
GradientError: error[GL524]: the output differs from the reference's at [31] by 12.4%, ...
```
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL524",
    "reference-mismatch",
    Severity.ERROR,
    __doc__,
    impact="the model computes or learns another function than the one that was meant",
    help="compare the two at that place; if it is an approximation, declare `# gradlint: rtol=...`",
)
