"""Generates inputs for a Function, varies them, and shrinks those that fail."""
