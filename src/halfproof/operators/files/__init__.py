"""Case files to operators. No torch."""
