"""Runs a recorded call again, without touching the program."""
