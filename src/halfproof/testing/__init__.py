"""The pytest side: the matrix of trials, one trial's assertions, and the run's report."""
