"""Says before a check runs if its data is too small to pass."""

import logging
from collections.abc import Sequence, Sized

from torch.utils.data import DataLoader, IterableDataset

from halfproof.record.formatting import counted
from halfproof.record.limits import Limit, as_share, require_fraction
from halfproof.stats.paired import fewest_examples
from halfproof.tasks.case import Case
from halfproof.text import printable

_LOG = logging.getLogger("halfproof")


def warn_if_too_small(case: Case, max_drop: Limit) -> None:
    """The check still runs, since even a little data can prove a failure."""
    # If `case` is not a Case, the check that follows says so.
    if not isinstance(case, Case) or case.task.failure_cost is None:
        return
    require_fraction("max_drop", as_share(max_drop))
    examples = _count_examples(case)
    needed = fewest_examples(case.task.failure_cost, as_share(max_drop))
    if examples and examples < needed:
        _LOG.warning(
            f"{printable(case.name)} has {counted(examples, 'example')}, and proving a limit of "
            f"{max_drop} takes at least {needed:,} if no answer changes. Unless this check fails, "
            "expect it to be inconclusive."
        )


def _count_examples(case: Case) -> int | None:
    """At most how many examples there are. None if only a pass over the data would tell."""
    data = case.data
    if len(case.order):
        return len(case.order)
    if isinstance(data, DataLoader):
        dataset = data.dataset
        if data.batch_sampler is None or isinstance(dataset, IterableDataset):
            return None  # each of its items may be a whole batch
        return len(dataset) if isinstance(dataset, Sized) else None
    if isinstance(data, list | tuple):
        return sum(batch.size for batch in case.batches())
    if isinstance(data, Sequence) and data:  # its batches may be decoded only as they are read
        return len(data) * next(case.batches()).size
    return None
