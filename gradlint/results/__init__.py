"""What a trace has established, as plain values. Needs no torch."""
