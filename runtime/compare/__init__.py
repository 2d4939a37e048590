"""`gradlint compare`: records one run of a program, and holds two recordings against each other.

Inside a run, `observer` hooks torch, `steps` records gradients and weights, and `dataflow` records
a few sums of every value. Afterwards `differences` measures, and `locating` finds the line.
"""
