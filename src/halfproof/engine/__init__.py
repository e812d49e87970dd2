"""What users ship: hp.optimize, its kernels and tuning files."""
