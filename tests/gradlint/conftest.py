import functools
import inspect

from click.testing import CliRunner

# click 8.1 mixes stderr into stdout unless it is told not to.
if "mix_stderr" in inspect.signature(CliRunner).parameters:
    CliRunner.__init__ = functools.partialmethod(CliRunner.__init__, mix_stderr=False)
