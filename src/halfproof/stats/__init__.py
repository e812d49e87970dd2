"""Paired intervals, and the rule for timings. No torch."""
