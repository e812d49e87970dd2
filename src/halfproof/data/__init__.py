"""Files and tag sequences to examples. Nothing here imports torch."""
