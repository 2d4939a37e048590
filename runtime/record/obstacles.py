"""Reasons for skipping a call that more than one part of the tracer can meet."""

TOO_LITTLE_MEMORY = (
    "too little memory was free to check it; use a smaller batch, or `--only` for a part"
)
COMMUNICATES = "it communicates with other ranks, which a replay must not; trace it on one process"
