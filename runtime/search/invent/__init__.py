"""Finds inputs for a Function that no script calls, for `gradlint test`."""
