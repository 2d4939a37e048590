"""Reading source: outlines, names, imports, and where the Functions are."""
