"""One trace: the tracer, and the review after each backward pass."""

import torch

from gradlint.core.options import UnsupportedTorch

SUPPORTED = "gradlint supports torch 2.8 to 2.14"

# Before any other import, which on an older torch would fail without saying why.
if tuple(map(int, str(torch.__version__).split(".")[:2])) < (2, 8):
    raise UnsupportedTorch(f"torch {torch.__version__} is too old; {SUPPORTED}")
