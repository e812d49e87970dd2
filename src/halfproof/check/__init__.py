"""Runs the sides of a check, and turns what it saw into a row."""
