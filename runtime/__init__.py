"""The runtime pass: record calls, watch the backward, replay each call, and report."""
