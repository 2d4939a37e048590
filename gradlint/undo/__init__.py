"""Undoes what a run wrote, so that a run which gradlint ends costs the user no file.

Each Python process of the run logs a path, and backs it up, just before it changes it
(`recorder`). A process outside the run (`guardian`) reads the log, and rolls the changes back.
"""
