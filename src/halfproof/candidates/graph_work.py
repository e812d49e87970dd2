"""What the audits of runtimes share: types by any runtime's name, and multiply-adds from shapes."""

import re
from collections.abc import Sequence
from math import prod

from halfproof.candidates.audit import Audit
from halfproof.hardware.precision import PRECISIONS

Shape = Sequence[int]

_TYPE_NAMES = {
    "float|f32": "fp32",
    "double|f64": "float64",
    "bfloat16": "bf16",
    "float16|f16": "fp16",
    "float8.*|f8.*": "fp8",
    "u?int8|[iu]8": "int8",
    "u?int4|[iu]4|nf4": "int4",
}
# A first call or a busy machine only ever adds time, so the least of several passes is taken.
TIMED_PASSES = 5
# What a runtime may spend on a node that does next to nothing.
_OVERHEAD = 100e-6


def precision_named(element_type: str) -> str:
    name = element_type.lower()
    return next((short for form, short in _TYPE_NAMES.items() if re.fullmatch(form, name)), name)


def stored_as(element_type: str) -> str | None:
    """If it is a precision whose weights count however they are multiplied."""
    name = precision_named(element_type)
    return name if name in PRECISIONS and PRECISIONS[name].stored else None


def matmul(left: Shape, result: Shape) -> int:
    """Whichever operand is transposed, and whichever is broadcast."""
    if len(result) < len(left):  # by a vector
        return prod(left)
    if len(left) == 1:
        return prod(result) * left[0]
    return prod(result) * prod(left[-2:]) // max(result[-2], 1)


def add_timed(audit: Audit, operator: str, computed: str, seconds: float) -> None:
    """For an operator that may multiply matrices. As in PyTorch, 16-bit operands clear it."""
    audit.unknown.add(operator)
    if computed not in ("bf16", "fp16") and seconds > _OVERHEAD:
        audit.unseen_seconds[operator] = audit.unseen_seconds.get(operator, 0) + seconds - _OVERHEAD
