"""Shares findings between the ranks of a distributed loop. In one process, it changes nothing.

Whatever decides a verdict, or whether the loop runs again, goes through here. So every rank takes
the same path, and none waits in a run that the others never start.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from halfproof.errors import UsageError

Finding = TypeVar("Finding")

_LONGEST_WAIT = timedelta(hours=24)
_WAIT_AFTER_AN_ERROR = timedelta(seconds=60)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather(finding: Finding) -> list[Finding]:
    """Every rank's finding, in order of rank."""
    if count() == 1:
        return [finding]
    findings: list[Any] = [None] * count()
    dist.all_gather_object(findings, finding)
    return findings


def first(findings: Iterable[Finding | None]) -> list[Finding]:
    """The findings of the first rank that has any, without the Nones."""
    own = [finding for finding in findings if finding is not None]
    return next(filter(None, gather(own)), [])


@contextmanager
def refusing_together() -> Iterator[None]:
    """Raises a `UsageError` on every rank if one of them does. Gather nothing inside it."""
    refusal = None
    try:
        yield
    except UsageError as error:
        refusal = error
    messages = first([str(refusal) if refusal else None])
    if messages:
        raise refusal or UsageError(messages[0])


def wait_for_the_others(name: str, error: Exception | None) -> None:
    """Waits until every rank has left the loop, which this one did with `error`.

    After an error, the others may be inside one of the loop's own collectives. So they meet in the
    group's store, where no message can be taken for a gradient, and this rank soon gives up.
    """
    if count() == 1:
        return
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    run = store.add(f"halfproof/runs/{dist.get_rank()}", 1)
    if store.add(f"halfproof/left/{run}", 1) == count():
        store.set(f"halfproof/all-left/{run}", "")
    try:
        store.wait([f"halfproof/all-left/{run}"], _WAIT_AFTER_AN_ERROR if error else _LONGEST_WAIT)
    except RuntimeError as timeout:
        how = f"raised {type(error).__name__}: {error}" if error else "ended"
        raise UsageError(
            f"{name}: the other ranks are still in the loop, but on rank {dist.get_rank()} it {how}"
        ) from (error or timeout)
