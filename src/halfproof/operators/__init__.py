"""Single operators: their case files, float64 references, timing and tuning."""
