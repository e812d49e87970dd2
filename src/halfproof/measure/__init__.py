"""Runs the prepared models: predictions, timings, and the audit of what precision really ran."""
