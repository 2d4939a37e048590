"""Every private torch API that the tracer uses, so that a new torch breaks one package."""

# ruff: noqa: F403
from gradlint.runtime.internals.compilers import *
from gradlint.runtime.internals.distributed import *
from gradlint.runtime.internals.eager import *
from gradlint.runtime.internals.operators import *
from gradlint.runtime.internals.transforms import *
