"""Everything that is rendered from a run's results. It decides nothing, and needs no torch."""
