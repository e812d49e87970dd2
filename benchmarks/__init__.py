"""Measurements for docs/figures.md. They time things, so no test runs them."""
