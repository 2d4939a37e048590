"""Follows each gradient from backward into the weights."""
