"""Plain eager runs beside compiled and transformed calls, in which single ops can be seen."""
