"""The abstract interpreter that follows a Function path by path."""
