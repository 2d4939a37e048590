"""Calls that span several ranks, which replay them together."""
