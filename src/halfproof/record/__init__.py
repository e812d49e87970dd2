"""Verdicts, rows, results.json, settings and baselines. No torch."""
