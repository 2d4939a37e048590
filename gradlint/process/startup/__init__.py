"""Put on `PYTHONPATH` by `gradlint trace`, so that every Python process starts a tracer."""
