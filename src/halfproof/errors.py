"""What says "fix your input" rather than "the model failed"."""

import sys
import traceback


class UsageError(ValueError):
    """A bad model, data set, file or argument. The message names the cause."""


def describe_exit(request: SystemExit) -> str:
    """Names the line of the user's code that asked to exit, whose status could pass for ours."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(request.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    ]
    return f"There is no verdict: {places[-1]} raised {request!r}."
