"""Locates and parses the source of the running program, and returns facts about it."""
