"""Turns verdicts and faults into counts, findings and reproducers."""
