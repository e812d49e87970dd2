"""Picks the fastest way to run a model, among those that are proven safe."""
