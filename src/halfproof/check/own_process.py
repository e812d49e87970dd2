"""Runs a check in a process of its own, for a backend that changes PyTorch for good."""

from collections.abc import Callable
from pickle import PicklingError
from typing import TypeVar

from joblib.externals.loky import ProcessPoolExecutor

from halfproof.candidates.variant import Variant
from halfproof.errors import UsageError

Returned = TypeVar("Returned")


def where_it_is_safe(variant: Variant, check: Callable[[], Returned]) -> Returned:
    if not variant.candidate.needs_own_process:
        return check()
    # Unlike multiprocessing, loky can send lambdas, and does not run the caller's script again.
    with ProcessPoolExecutor(max_workers=1) as worker:
        try:
            return worker.submit(check).result()
        except PicklingError as error:
            raise UsageError(
                f"{variant.candidate.name} runs in its own process, but the case cannot be "
                "pickled. Give the model and the data as functions."
            ) from error
