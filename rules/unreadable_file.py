"""A file cannot be read or parsed.

Its Functions went unchecked. Only files that seem to define a Function are parsed, so this is not
a general syntax check. The same code reports input beyond a limit: 2 MB of source in a file with
Functions, 200 MB for any file, and 200 levels of nesting in a Function or its helpers.

Bad:

```python
class Double(torch.autograd.Function):
    def backward(ctx, grad)
        return 2 * grad
```

Good:

```python
class Double(torch.autograd.Function):
    def backward(ctx, grad):
        return 2 * grad
```
"""

from __future__ import annotations

from gradlint.catalog import Rule
from gradlint.core.findings import Finding, Location, Severity

RULE = Rule("GL001", "unreadable-file", Severity.ERROR, __doc__)


def report(path: str, error: Exception) -> Finding:
    line, column = 1, 1
    if isinstance(error, SyntaxError):
        line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
        message = f"cannot parse this file: {error.msg}"
    else:
        message = f"cannot read this file: {getattr(error, 'strerror', None) or error}"
    return RULE.finding(
        message, subject="", location=Location(path, line, column, line, column + 1)
    )


def report_function(
    path: str, line: int, name: str, error: SyntaxError | RecursionError
) -> Finding:
    reason = error.msg if isinstance(error, SyntaxError) else "the code is nested too deeply"
    location = Location(path, line, 1, line, 2)
    return RULE.finding(f"cannot check `{name}`: {reason}", subject=name, location=location)
