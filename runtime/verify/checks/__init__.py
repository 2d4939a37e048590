"""The questions that are asked of a call, one to a file."""
