"""Diagnosis: from a symptom to the line that caused it."""
