"""Numbers to verdicts. NumPy only."""
