"""What `verify` asks of a call as a whole, beyond its single ops."""
