"""The version, apart from the entry points, which lie above all that prints it."""

__version__ = "0.2.0"
