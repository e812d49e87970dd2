"""One row as a message: `str(result)`, a failure in pytest, and what `halfproof check` prints."""

from halfproof.record.formatting import counted
from halfproof.record.rows import (
    EXPORTED,
    USER_SUPPLIED,
    AccuracyResult,
    OpResult,
    Overflow,
    Result,
    StepTime,
    TrainingResult,
)
from halfproof.record.verdicts import DIAGNOSABLE, RED, Cause, Verdict
from halfproof.text import code_block, printable_lines, wrap

_SETTLED_BY_LABELS = (Cause.TOO_FEW_LABELS, Cause.TOO_FEW_EXAMPLES, Cause.ACCURACY)
_LISTED_TO_LABEL = 8


def row_text(row: Result, width: int | None = None, *, with_diagnosis: bool = True) -> str:
    """Sentences are wrapped to `width`, if there is one. Code and commands never are.

    `with_diagnosis=False` leaves out the diagnosis's summary, for a caller that prints it in full.
    """
    sentences = [_verdict(row)]
    if row.waiver:
        sentences.append(f"Known failure: {row.waiver}")
    sentences += _details(row)
    if with_diagnosis and isinstance(row, AccuracyResult) and row.diagnosis:
        sentences.append(f"Diagnosis: {row.diagnosis['summary']}")
    sentences += [f"Note: {note}" for note in row.fallbacks + row.warnings]

    lines = [wrap(sentence, width) for sentence in sentences]
    if row.code:
        lines += [code_caption(row), code_block(row.code)]
    if row.reproduce and row.verdict in RED:
        lines.append(f"Reproduce:  {row.reproduce}")
        if _is_worth_diagnosing(row):
            lines.append(f"Find the cause:  {_how_to_diagnose(row.reproduce)}")
    return printable_lines("\n".join(lines))


def code_caption(row: Result) -> str:
    """The line that introduces a row's `code`."""
    if row.mode == USER_SUPPLIED:
        return "Your candidate was built by this code:"
    return "The model was run with this code:"


def overflow_warning(overflow: Overflow) -> str:
    where = f"the output of {overflow.module or 'the model'}"
    return f"In FP32, {where} reaches {overflow.peak:,.0f}; FP16's largest number is 65,504."


def _verdict(row: Result) -> str:
    how = [row.mode, row.backend, row.device]
    if row.threads:
        how.append(counted(row.threads, "thread"))
    if row.plan:
        how.append("with a plan")
    outcome = f"{row.verdict}, {row.cause}" if row.cause else row.verdict
    return f"{row.case} at {row.precision} ({', '.join(how)}): {outcome}: {row.reason}"


def _details(row: Result) -> list[str]:
    if isinstance(row, AccuracyResult):
        return _accuracy_details(row)
    if isinstance(row, TrainingResult) and row.step_time:
        return [_step_time(row.step_time)]
    if isinstance(row, OpResult):
        return _operator_details(row)
    return []


def _operator_details(row: OpResult) -> list[str]:
    lines = [f"Known: {finding}" for finding in row.findings]
    lines += [f"Declined: {declined}" for declined in row.declined]
    if row.speedups:
        speedups = (f"{name} {speedup.value:.2f}x" for name, speedup in row.speedups.items())
        lines.append(f"Speed-ups: {', '.join(speedups)}.")
    return lines


def _accuracy_details(row: AccuracyResult) -> list[str]:
    lines = []
    if row.changed and not _is_a_pass_on_errors(row):
        lines.append(f"{row.changed:,} of {row.examples:,} examples changed.")
    if row.verdict != Verdict.PASS:
        for example in row.changed_examples:
            text = f" {example.text!r}" if example.text else ""
            lines.append(f"  example {example.index}{text}: {example.change}")
        if row.to_label and row.cause in _SETTLED_BY_LABELS:
            lines.append(_which_to_label(row))
    if row.fp16_overflow:
        harmless = " That did no harm on this data." if row.verdict == Verdict.PASS else ""
        lines.append(overflow_warning(row.fp16_overflow) + harmless)
    return lines


def _which_to_label(row: AccuracyResult) -> str:
    shown = [str(position) for position in row.to_label[:_LISTED_TO_LABEL]]
    if len(row.to_label) > len(shown):
        shown.append("...")
    how = "result.to_label lists them"
    if (row.reproduce or "").startswith("halfproof check hf:"):
        how = "--to-label FILE writes them to a CSV file"
    examples = counted(len(row.to_label), "unlabelled example")
    return f"Label the {examples} whose answers differ: {', '.join(shown)} ({how})."


def _is_a_pass_on_errors(row: AccuracyResult) -> bool:
    """An error such as MAE moves a little in most examples, so their count would only alarm."""
    scores = row.deciding_metrics.values()
    return row.verdict == Verdict.PASS and not any(score.higher_is_better for score in scores)


def _step_time(time: StepTime) -> str:
    times = f"A training step takes {time.value:.3g} s, against {time.fp32:.3g} s in FP32"
    if time.speedup >= 1:
        return f"{times}: a speed-up of {time.speedup:.2f}x."
    return f"{times}: it is slower, at {time.speedup:.2f}x FP32's speed."


def _is_worth_diagnosing(row: Result) -> bool:
    """Whether keeping some modules in FP32 might fix the failure, and that was not yet tried."""
    return (
        isinstance(row, AccuracyResult)
        and row.cause in DIAGNOSABLE
        and row.precision in ("bf16", "fp16")
        and row.mode not in (USER_SUPPLIED, EXPORTED)
        and not row.diagnosis
    )


def _how_to_diagnose(reproduce: str) -> str:
    if reproduce.startswith("halfproof "):
        return f"{reproduce} --diagnose"
    if reproduce.startswith("pytest "):
        return f"{reproduce} --halfproof-diagnose"
    return "call hp.diagnose"
