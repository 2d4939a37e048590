"""Reasons for skipping a call that more than one part of the tracer can meet."""

TOO_LITTLE_MEMORY = (
    "too little memory was free to check it; use a smaller batch, or `--only` for a part"
)
COMMUNICATES = "it communicates in a way that cannot be replayed; trace it on one process"
JOINT = "it communicates, and so is checked only with its other ranks; trace all of them"
SHARDED = "its DTensors are checked only with their other ranks; trace all of them"
CUDA_GRAPH = "it launches a CUDA graph, which is never replayed; trace a run without graphs"
CUDNN_DROPOUT = "a replay would disturb cuDNN's dropout state; trace it with `dropout=0`"


class ReplayRefused(BaseException):
    """The replay must stop. Not an Exception, so that the replayed code cannot swallow it."""
