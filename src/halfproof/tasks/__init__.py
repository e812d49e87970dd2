"""Outputs and targets to counts for each example, and metrics."""
