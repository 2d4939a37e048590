"""The part of `trace` that needs no torch: its options and its processes."""
