"""Whether a row's work or memory grew. These are counted, so they repeat on a noisy machine."""

from collections.abc import Iterator

from halfproof.record.formatting import size
from halfproof.record.measurements import Snapshot

# The counts are exact. These leave room for a library that pads or buffers a little differently.
_MOST_GROWTH = 0.02  # of the work, and of the weights
_MOST_PEAK_GROWTH = 0.10
_MOST_SHARE_LOST = 0.02
_SHARES = {"share": "computed", "stored_share": "stored"}


def growth(old: Snapshot, new: Snapshot) -> Iterator[tuple[str, str]]:
    """The name of each flag, and its evidence."""
    if old.workload is None or new.workload is None:  # an earlier release counted differently
        return
    both = {name: (old.counts[name], new.counts[name]) for name in old.counts if name in new.counts}

    def grew(name: str, by: float) -> bool:
        return name in both and both[name][1] > both[name][0] * (1 + by)

    def sizes(name: str) -> str:
        return " to ".join(size(int(count)) for count in both[name])

    if grew("weights", _MOST_GROWTH):
        yield "weights", f"the weights grew from {sizes('weights')}"
    if old.workload != new.workload:  # the rest depend on the batches
        return
    if grew("peak", _MOST_PEAK_GROWTH):
        yield "memory", f"the peak memory grew from {sizes('peak')}"
    if grew("work", _MOST_GROWTH):
        then, now = both["work"]
        yield "work", f"the multiply-adds rose {f'by {now / then - 1:.0%}' if then else 'from 0'}"
    for name, how in _SHARES.items():
        then, now = both.get(name, (0, 0))
        if now < then - _MOST_SHARE_LOST:
            share = f"the share of the work that is {how} in {new.precision}"
            yield "share", f"{share} fell from {then:.0%} to {now:.0%}"
