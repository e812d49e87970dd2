"""Keeps `torch.compile` from quietly running a function eagerly while it is being checked."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A check meets many sizes and layouts, and torch's own limit is 8.
_MOST_COMPILATIONS = 128


@contextmanager
def always_compiled() -> Iterator[None]:
    """Inside it, a compiled function is compiled afresh for its inputs, or else it raises.

    Past its limit on recompiling, torch would run the eager code, and that is what would be judged.
    """
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and importing it takes seconds
        yield
        return
    torch.compiler.reset()  # an earlier check may have used up the limit
    limit = max(_MOST_COMPILATIONS, torch._dynamo.config.recompile_limit)
    with torch._dynamo.config.patch(
        recompile_limit=limit, fail_on_recompile_limit_hit=True, suppress_errors=False
    ):
        try:
            yield
        finally:
            torch.compiler.reset()  # or what is timed next would be the code for dynamic sizes


def gave_up_compiling(error: Exception) -> bool:
    """Whether the error is the one that `always_compiled` raises in place of running eagerly."""
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)
