"""The part of `trace` that needs no torch: its options, its processes and its books."""
