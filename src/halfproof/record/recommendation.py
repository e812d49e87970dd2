"""What `halfproof recommend` answers, as results.json holds it."""

from dataclasses import dataclass
from typing import Annotated

from halfproof.record.fields import About, Count, Stored
from halfproof.record.parts import PlanRecord
from halfproof.record.rows import Memory, Speedup
from halfproof.record.verdicts import Cause, Verdict


@dataclass(frozen=True, kw_only=True)
class Way(Stored):
    """One way to run the model. Its evidence is in the rows that have the same names."""

    precision: str
    mode: str
    backend: Annotated[str, About("Or the candidate's name.")]
    plan: PlanRecord | None = None
    code: Annotated[str, About("The line that runs the model so.")]
    speedup: Annotated[Speedup | None, About("Over stock FP32.")] = None
    memory: Memory | None = None
    cause: Cause | None = None
    reason: Annotated[str, About("Why it won, or lost.")]


@dataclass(frozen=True, kw_only=True)
class Recommendation(Way):
    """The fastest way that is proven safe. It is stock FP32 if no such way is proven faster."""

    verdict: Annotated[Verdict, About("If it is not pass, nothing is recommended.")]
    cases: tuple[str, ...]
    device: str
    threads: Count | None = None
    fp32_memory: Annotated[Memory | None, About("Stock FP32's.")] = None
    smallest: Annotated[Way | None, About("A safe way that would only save memory.")] = None
    others: Annotated[tuple[Way, ...], About("Those that lost.")] = ()
