"""results.json, and everything that is rendered from it. No torch."""
