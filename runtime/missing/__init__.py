"""Parameters and loss terms that get no gradient."""
