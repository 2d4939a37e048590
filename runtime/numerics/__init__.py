"""Measures derivatives, and holds claimed gradients against them."""
