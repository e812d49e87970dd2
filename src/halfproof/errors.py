"""The one exception that means "fix your input" rather than "the model failed"."""


class UsageError(ValueError):
    """A bad model, data set, file or argument. The message names the cause."""
