"""Makes a copy of a model run in low precision."""

MODES = ("autocast", "cast", "pretrained")
