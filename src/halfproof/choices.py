"""The names that select what to run. No torch, so the plugin and the command can use them."""

from collections.abc import Collection

from halfproof.errors import UsageError

PRECISIONS = ("fp32", "bf16", "fp16")
MODES = ("autocast", "cast")
BACKENDS = ("native", "onednn", "compile", "ipex")
DEVICES = ("cpu", "cuda")


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise UsageError(f"Unknown {what} {value!r}. Choose from {', '.join(choices)}.")
