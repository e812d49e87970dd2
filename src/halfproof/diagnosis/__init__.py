"""Finds what must stay in FP32, by experiment: keep a module in FP32, and measure again."""
