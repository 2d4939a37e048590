"""`--explore`: variants of a trusted call, which differ from it in one thing."""
