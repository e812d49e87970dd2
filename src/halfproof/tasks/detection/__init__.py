"""Object detection, scored by matching boxes."""
