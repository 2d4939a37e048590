"""An output or a gradient differs from that of the reference given to `gradlint.verify`.

The reference runs in float64, with its weights and casts widened. Outputs and the arguments'
gradients are compared as a whole, by slice and by element. Outputs that the reference lacks are
not compared, nor are integer outputs in half precision.

The call may be off by 2.5 times the rounding error, and a single element by up to 25 times. The
rounding error is the largest of these:

- the reference's own error when it runs in the call's dtype;
- the change in its result when the inputs are rounded once;
- one rounding of the result in half precision, 4e-6 in float32, and 1e-10 in float64. On CUDA,
  float32 counts as float16, because of TF32.

One element in each row of a gradient may also carry the rounding of a sum over that row, up to a
quarter of the row's largest element. A right bfloat16 kernel can exceed that over long rows;
`# gradlint: rtol=...` allows more. If the tolerance comes to over 50%, the call is undecided.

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
