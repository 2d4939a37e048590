"""Holding the gradient that backward returns against the derivative of forward."""
