"""Recording: what the program called, on which values, and what flowed back."""
