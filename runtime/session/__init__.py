"""One trace: the tracer, and the review after each backward pass."""
