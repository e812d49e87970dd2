"""Expands cases into one test for each way to run them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

import pytest
import torch

from halfproof.backends import BACKENDS
from halfproof.backends.plan import Plan
from halfproof.case import Case
from halfproof.choices import PRECISIONS
from halfproof.errors import UsageError
from halfproof.ops.activation import Activation
from halfproof.ops.check import Op, named_apart
from halfproof.variant import Variant

Choice = TypeVar("Choice")

DEFAULT_BACKENDS = ("native", "onednn")


def parametrize(
    *cases: Case | Op,
    precisions: Iterable[str] | None = None,
    backends: Iterable[str] | None = None,
    modes: Iterable[str] | None = None,
    devices: Iterable[str] | None = None,
    threads: Iterable[int] | None = None,
    plan: Plan | None = None,
) -> pytest.MarkDecorator:
    """Runs a test's `trial` for each case, precision, backend, mode, device and thread count.

    The defaults are every precision, native and onednn, autocast, and every device present.
    With a plan, they are the plan's precision and mode. An operator has only the native backend.
    """
    if not cases or not all(isinstance(case, Case | Op) for case in cases):
        raise UsageError("hp.parametrize takes one or more hp.Case objects or operators.")
    present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    matrix = Matrix(
        cases,
        _listed("precisions", precisions) or ([plan.precision] if plan else PRECISIONS),
        _listed("backends", backends),
        _listed("modes", modes) or [None],
        _listed("devices", devices) or present,
        _listed("threads", threads) or [None],
        plan,
    )
    return pytest.mark.halfproof(matrix=matrix)


@dataclass(frozen=True)
class Matrix:
    cases: Sequence[Case | Op]
    precisions: Sequence[str]
    backends: Sequence[str] | None
    modes: Sequence[str | None]
    devices: Sequence[str]
    threads: Sequence[int | None]
    plan: Plan | None

    def parameters(self, selected_backends: Sequence[str] | None) -> Iterator[Any]:
        """`selected_backends` replaces the default backends, and narrows a test's own list."""
        backends = self.backends or selected_backends or DEFAULT_BACKENDS
        backends = [name for name in backends if name in (selected_backends or backends)]
        choices = product(self.precisions, self.modes, backends, self.devices, self.threads)
        variants: dict[str, Variant] = {}
        for choice in choices:
            variant = Variant.of(*choice, plan=self.plan)
            if variant.device_type in BACKENDS[variant.backend].devices or len(backends) == 1:
                variants.setdefault(_identifier(variant), variant)
        cases = [case for case in self.cases if isinstance(case, Case)]
        for case, (identifier, variant) in product(cases, variants.items()):
            yield _parameter(case, variant, identifier)

        ops = named_apart([op for op in self.cases if not isinstance(op, Case)])
        native = dict.fromkeys(
            (v.precision, v.device, v.threads) for v in variants.values() if v.backend == "native"
        )
        for op, (precision, device, threads) in product(ops, native):
            if precision != "fp32" or not isinstance(op, Activation):
                identifier = f"{precision}-{device}" + (f"-{threads}t" if threads else "")
                yield _parameter(op, Variant(precision, device=device, threads=threads), identifier)


def _parameter(subject: Case | Op, variant: Variant, identifier: str) -> Any:
    marks = [getattr(pytest.mark, name) for name in (variant.precision, variant.device_type)]
    name = (
        subject.name
        if isinstance(subject, Case)
        else re.sub(r"[ ()#]+", "-", subject.name).rstrip("-")
    )
    return pytest.param((subject, variant), id=f"{name}-{identifier}", marks=marks)


def _identifier(variant: Variant) -> str:
    """Leaves out what makes no difference, so that such variants collapse into one test."""
    has_mode = variant.precision != "fp32" and not BACKENDS[variant.backend].own_mode
    has_threads = variant.threads and variant.device_type == "cpu"
    parts = (
        variant.precision,
        variant.backend,
        has_mode and variant.mode,
        variant.device,
        has_threads and f"{variant.threads}t",
        variant.plan and "plan",
    )
    return "-".join(str(part) for part in parts if part)


def _listed(name: str, given: Iterable[Choice] | None) -> list[Any] | None:
    if given is None:
        return None
    choices = [given] if isinstance(given, str | int) else list(given)
    if not choices:
        raise UsageError(f"hp.parametrize was given no {name}, so nothing would be tested.")
    return choices
