"""Checks any function of tensors against float64, and times it against its reference."""
