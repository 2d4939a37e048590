"""Takes a recorded call to a verdict."""
