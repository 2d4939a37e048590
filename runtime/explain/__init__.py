"""Decides what a mismatch means, and puts it into words."""
