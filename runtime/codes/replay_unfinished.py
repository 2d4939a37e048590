"""The run ended while this call was being replayed.

The replay crashed the process, hung, or was interrupted. The report holds what was found until
then, and without a failing finding the exit status is 3. A kernel that crashes here often
assumes a dtype or a layout without checking it.
"""

from gradlint.core.findings import Severity
from gradlint.runtime.codes import RuntimeRule

RULE = RuntimeRule(
    "GL515",
    "replay-unfinished",
    Severity.NOTE,
    __doc__,
    impact="the calls that were still waiting have not been checked",
    help="make the kernel check its inputs, or declare `# gradlint: no-replay` on the class",
)
