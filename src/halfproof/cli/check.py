"""Judge one model's accuracy and speed, or a training loop, at one precision."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from halfproof.candidates import BACKENDS
from halfproof.casting import MODES
from halfproof.check.settings import Settings, find_settings
from halfproof.cli.check_training import add_training_arguments, check_training
from halfproof.cli.hub_options import (
    add_hub_arguments,
    default_mode,
    jobs_of,
)
from halfproof.cli.to_label import require_writable, save_to_label
from halfproof.errors import INTERRUPTED, NOTHING_JUDGED, UsageError
from halfproof.hardware.precision import PRECISIONS
from halfproof.record.arguments import limit, memory, positive
from halfproof.record.document import Document, new_document
from halfproof.record.files import to_json
from halfproof.record.limits import TRAINING_LIMITS
from halfproof.record.verdicts import Outcome, Verdict, exit_status
from halfproof.report.headline import judged_nothing
from halfproof.text import terminal_width

if TYPE_CHECKING:
    from halfproof.candidates.configuration import Configuration
    from halfproof.check.gate import JobResult, Policy
    from halfproof.check.shards import Shard
    from halfproof.tasks.case import Case
    from halfproof.training.loop import Training

_FOR_ACCURACY = ("max_drop", "diagnose", "to_label")
_FOR_SPEED = ("min_speedup", "max_memory")
# The other options are about inference, or are choices that a training loop makes itself.
_FOR_TRAINING = ("precision", "json", "verbose", *TRAINING_LIMITS.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="package.module:case, file.py:case or hf:NAME_OR_FOLDER")
    add("--candidate", help="judge this in place of a cast: model.onnx, model.xml or file.py:name")
    add("--precision", choices=PRECISIONS, help="default: the plan's, or bf16")
    add("--mode", choices=MODES, help="default: the plan's, pretrained for hf:, or autocast")
    add("--backend", choices=BACKENDS, default="native", help="default: native")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--only", choices=("accuracy", "speed"), help="skip the other check")
    add("--max-drop", type=limit, help="such as 0.005, or 1%% of FP32; default: 0.01")
    add("--min-speedup", type=positive, help="default: 1")
    add("--max-memory", type=memory, help="a pass's peak, such as 500MB, or 60%% of FP32")
    add("--threads", type=int, help="for the speed check; default: PyTorch's")
    add("--budget", type=positive, default=60.0, help="seconds for timing; default: 60")
    add(
        "--to-label", metavar="FILE", type=Path, help="write a CSV of the examples that need labels"
    )
    add("--json", action="store_true", help="print the results as JSON, and nothing else")
    add("-v", "--verbose", action="store_true", help="print every table in full")

    add = parser.add_argument_group("plans").add_argument
    add("--plan", metavar="FILE", help="keep the modules that this plan names in FP32")
    add(
        "--keep-fp32",
        action="append",
        default=[],
        metavar="MODULE",
        help="such as head or *.wo; repeat it for more",
    )
    add(
        "--fp32-output",
        action="append",
        default=[],
        metavar="MODULE",
        help="leave its output in FP32",
    )
    add("--diagnose", action="store_true", help="find what must stay in FP32, and why")
    add("--save-plan", metavar="FILE", type=Path, help="for the plan found: .json, or .py for code")
    add(
        "--max-experiments", type=int, default=200, metavar="N", help="for --diagnose; default: 200"
    )
    add_training_arguments(parser)
    add_hub_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from halfproof.candidates.export.candidate import Exported
    from halfproof.candidates.exporting import ExportingBackend
    from halfproof.casting.plan import require_replaceable
    from halfproof.check.shards import Shard
    from halfproof.cli.addresses import load_subject
    from halfproof.hardware.machine import describe_machine
    from halfproof.progress import until_interrupted

    settings = find_settings(Path.cwd())
    shard = Shard.from_environment()
    if args.diagnose and shard.ranks > 1:
        raise UsageError("--diagnose runs in one process. Start it without torchrun.")
    _refuse_options_of_a_check_left_out(args)
    if args.save_plan:
        require_replaceable(args.save_plan)  # before the work, so that none is lost

    # Whatever the user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="halfproof")  # the results carry these
        configuration = _configuration(args)
        is_file = isinstance(configuration.candidate, Exported | ExportingBackend)
        cases = jobs_of(args, load_subject, can_generate=not is_file)
        _refuse_options_of_other_subjects(args, [case for case, _ in cases], configuration)
        if args.to_label:
            require_writable(args.to_label, cases[0][0])
        policy = _policy(args, settings, shard)
        jobs = {
            case: replace(policy, model_arguments=[args.model, *arguments])
            for case, arguments in cases
        }
        finished, complete = until_interrupted(_run_checks(jobs, configuration, args))
    if shard.rank > 0:  # the first rank reports for all of them
        return 0 if complete else INTERRUPTED

    results = []
    for job in finished:
        results.append(job.result)
        if job.confirmation is not None:
            results.append(job.confirmation)
    notes: list[str] = []
    # A rule can be called unused only if it names this case, and both of its checks ran.
    if complete and not args.only:
        for case in jobs:
            notes += settings.naming(case.name).unused(results)
    document = new_document(describe_machine(), results, complete=complete, notes=notes)
    _print_results(args, finished, document)
    if args.save_plan:
        _save_plan(args.save_plan, finished, len(jobs))
    if args.to_label and finished:
        save_to_label(args.to_label, cases[0][0], finished[0].result, args.encoding)

    if not complete:
        return INTERRUPTED
    if judged_nothing(results):
        return NOTHING_JUDGED
    return exit_status(Verdict.PASS if result.waiver else result.verdict for result in results)


def _policy(args: argparse.Namespace, settings: Settings, shard: Shard) -> Policy:
    from halfproof.check.gate import Policy
    from halfproof.diagnosis.diagnose import run_diagnosis

    diagnose = partial(run_diagnosis, max_experiments=args.max_experiments, progress=True)
    return Policy(
        settings,
        max_drop=args.max_drop,
        min_speedup=args.min_speedup,
        max_memory=args.max_memory,
        diagnose=diagnose if args.diagnose else None,
        always_diagnose=True,
        candidate_address=args.candidate,
        progress=shard.rank == 0,
        shard=shard,
    )


def _given(args: argparse.Namespace) -> list[str]:
    """The options that ask for something other than the default."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    defaults = vars(parser.parse_args(["--", args.model]))
    return [name for name, default in defaults.items() if getattr(args, name) != default]


def _refuse(args: argparse.Namespace, options: Collection[str], why: str) -> None:
    """Raises if any of these options was given. Ignored, it could pass for a limit that held."""
    for name in _given(args):
        if name in options:
            raise UsageError(f"--{name.replace('_', '-')} {why}.")


def _refuse_options_of_a_check_left_out(args: argparse.Namespace) -> None:
    if args.only == "speed":
        _refuse(args, _FOR_ACCURACY, "works on accuracy, which --only speed leaves out")
    if args.only == "accuracy":
        _refuse(args, _FOR_SPEED, "is part of the speed check, which --only leaves out")
    if not args.diagnose:
        _refuse(args, ["save_plan"], "needs --diagnose")


def _refuse_options_of_other_subjects(
    args: argparse.Namespace, subjects: Sequence[Case | Training], configuration: Configuration
) -> None:
    from halfproof.check.gate import DEFAULT_MAX_DROP, DEFAULT_MIN_SPEEDUP
    from halfproof.tasks.case import Case

    cases = [subject for subject in subjects if isinstance(subject, Case)]
    if not cases:
        others = vars(args).keys() - _FOR_TRAINING
        _refuse(args, others, f"is for a case, and {args.model} is a training")
        return
    _refuse(args, TRAINING_LIMITS.values(), f"is for a training, and {args.model} is a case")
    # Stored reproduce lines give the default limits to any case, so those are let through.
    takes_max_drop = any(case.task.takes_max_drop for case in cases)
    if not takes_max_drop and args.max_drop != DEFAULT_MAX_DROP:
        why = "limits a score. Instead, give max_error to hp.Outputs, or max_kl to generation"
        _refuse(args, ["max_drop"], why)
    if configuration.candidate.is_reference and args.min_speedup != DEFAULT_MIN_SPEEDUP:
        why = "compares a model with stock FP32, which this is. Give another precision or backend"
        _refuse(args, ["min_speedup"], why)


def _configuration(args: argparse.Namespace) -> Configuration:
    from halfproof.candidates.configuration import Configuration
    from halfproof.casting.plan import Plan
    from halfproof.cli.addresses import load_candidate

    mode = args.mode or default_mode(args)
    plan = None
    if args.keep_fp32 or args.fp32_output:
        if args.plan:
            raise UsageError("Give either --plan, or --keep-fp32 and --fp32-output.")
        plan = Plan(args.precision or "bf16", mode or "autocast", args.keep_fp32, args.fp32_output)
    elif args.plan:
        plan = Plan.load(args.plan)
    subject = args.precision or (plan.precision if plan else "bf16")
    if args.candidate:
        subject = load_candidate(args.candidate, args.precision)
    return Configuration.of(subject, mode, args.backend, args.device, args.threads, plan)


def _run_checks(
    jobs: dict[Case | Training, Policy], configuration: Configuration, args: argparse.Namespace
) -> Iterator[JobResult]:
    """Yields each check as it finishes, so that Ctrl-C loses only the one that is running."""
    from halfproof.check.enough_data import warn_if_too_small
    from halfproof.check.gate import JobResult, gate_jobs, gate_speed, max_drop_for
    from halfproof.check.skips import built_or_skipped
    from halfproof.training.loop import Training

    cases = {}
    for subject, policy in jobs.items():
        if isinstance(subject, Training):
            yield check_training(subject, args, policy)
        else:
            cases[subject] = policy
            if args.only != "speed" and policy.shard.rank == 0:
                warn_if_too_small(subject, max_drop_for(subject, configuration, policy))

    if cases:  # one model ships, so all of its jobs judge the same file
        built = built_or_skipped(next(iter(cases)), configuration)
        configuration = configuration if isinstance(built, Outcome) else built
    if args.only != "speed":
        for with_plan, job in gate_jobs(configuration, cases):
            configuration = with_plan  # so a plan that was found is what gets timed
            yield job
    # Timing comes last, when torchrun's other ranks have finished and the machine is quiet.
    if args.only != "accuracy":
        for case, policy in cases.items():
            if policy.shard.rank == 0:
                print(f"Timing, for at most {args.budget:g} s", file=sys.stderr)
                yield JobResult(gate_speed(case, configuration, policy, budget=args.budget))


def _print_results(
    args: argparse.Namespace, finished: Sequence[JobResult], document: Document
) -> None:
    from halfproof.report.brief import brief
    from halfproof.report.render import terminal
    from halfproof.report.rows import row_text

    if args.json:
        print(to_json(document), end="")
        return
    width = terminal_width()
    messages = []
    for job in finished:
        if job.diagnosis:
            messages.append(row_text(job.result, width, with_diagnosis=False))
            messages.append(job.diagnosis.as_text(width))
        else:
            messages.append(job.result.as_text(width))
    summary = terminal(document) if args.verbose else brief(document, explain=False)
    print(*messages, summary, sep="\n\n")


def _save_plan(path: Path, finished: Sequence[JobResult], job_count: int) -> None:
    """Saves the last plan, which extends the earlier ones, but only if it serves every job."""
    diagnosed = [job for job in finished if job.diagnosis]
    plans = {job.result.case: job.diagnosis.plan for job in diagnosed}
    if len(plans) == job_count and all(plans.values()):
        diagnosed[-1].diagnosis.plan.save(path)
