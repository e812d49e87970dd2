"""Tuned CPU operators, and the modules that stand in for the stock ones."""
