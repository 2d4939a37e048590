"""Verification: replay a recorded call and judge its gradient."""
