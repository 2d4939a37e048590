"""Whether samples see each other, or a position its future."""
