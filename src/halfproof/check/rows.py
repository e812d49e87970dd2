"""The fields that accuracy results and speed results have in common."""

from typing import Any

from halfproof.audit.coverage import audit_fields
from halfproof.candidates.audit import Audit
from halfproof.candidates.configuration import Configuration
from halfproof.check.sources import sources_of
from halfproof.record.verdicts import Outcome
from halfproof.tasks.case import Case


def result_fields(
    case: Case, configuration: Configuration, outcome: Outcome, audit: Audit | None = None
) -> dict[str, Any]:
    """Keyword arguments for a result: what was checked, its verdict, and what the audit found."""
    candidate = configuration.candidate
    fields: dict[str, Any] = {
        **configuration.names(case.name),
        "mode": candidate.reported_mode,
        "threads": configuration.threads,
        "plan": candidate.plan.to_dict() if candidate.plan else None,
        "code": candidate.for_case(case).code(configuration.device),
        "sources": sources_of(case, candidate, audit),
        "verdict": outcome.verdict,
        "cause": outcome.cause,
        "reason": outcome.reason,
    }
    if audit:
        fields.update(audit_fields(candidate, audit))
        fields["warnings"] += candidate.notes
    return fields
