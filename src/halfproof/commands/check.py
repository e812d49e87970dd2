"""Judge one model's accuracy and speed at one precision."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from halfproof.choices import BACKENDS, MODES, PRECISIONS
from halfproof.commands.arguments import limit, positive
from halfproof.commands.hub_options import (
    add_hub_arguments,
    case_from_arguments,
    reproducing_arguments,
)
from halfproof.errors import INTERRUPTED, UsageError
from halfproof.judge.verdicts import Verdict, exit_status
from halfproof.report.document import new_document, to_json
from halfproof.settings import find_settings
from halfproof.variant import Variant

if TYPE_CHECKING:
    from halfproof.case import Case
    from halfproof.diagnosis.findings import Diagnosis
    from halfproof.measure.shards import Shard
    from halfproof.results import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="package.module:case, file.py:case or hf:NAME_OR_FOLDER")
    add("--precision", choices=PRECISIONS, help="default: the plan's, or bf16")
    add("--mode", choices=MODES, help="default: the plan's, or autocast")
    add("--backend", choices=BACKENDS, default="native", help="default: native")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--only", choices=("accuracy", "speed"), help="skip the other check")
    add("--max-drop", type=limit, help="such as 0.005, or 1%% of FP32; default: 0.01")
    add("--min-speedup", type=positive, help="default: 1")
    add("--threads", type=int, help="for the speed check; default: PyTorch's")
    add("--budget", type=positive, default=60.0, help="seconds for timing; default: 60")
    add("--json", action="store_true", help="print the results as JSON, and nothing else")

    add = parser.add_argument_group("plans").add_argument
    add("--plan", metavar="FILE", help="keep the modules that this plan names in FP32")
    add("--keep-fp32", action="append", default=[], metavar="MODULE", help="repeat it for more")
    add("--fp32-output", action="append", default=[], metavar="MODULE", help="do not cast back")
    add("--diagnose", action="store_true", help="find what must stay in FP32, and why")
    add("--save-plan", metavar="FILE", type=Path, help="where --diagnose writes its plan")
    add(
        "--max-experiments", type=int, default=200, metavar="N", help="for --diagnose; default: 200"
    )
    add_hub_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from halfproof.measure.machine import describe_machine
    from halfproof.measure.shards import Shard
    from halfproof.progress import until_interrupted
    from halfproof.report.render import terminal

    variant, settings, shard = _variant(args), find_settings(Path.cwd()), Shard.from_environment()
    if args.diagnose and shard.ranks > 1:
        raise UsageError("--diagnose runs in one process. Start it without torchrun.")
    if args.diagnose and args.only == "speed":
        raise UsageError("--diagnose works on accuracy, which --only speed leaves out.")
    if (path := args.save_plan) and (
        not args.diagnose or not path.parent.is_dir() or path.is_dir()
    ):
        raise UsageError("--save-plan needs --diagnose, and a file in a folder that exists.")
    # Whatever the user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="halfproof")  # the results carry these
        case = _case(args)
        trial = variant.names(case.name)
        args.max_drop = args.max_drop or settings.limit("max-drop", trial) or 0.01
        args.min_speedup = args.min_speedup or settings.limit("min-speedup", trial) or 1.0
        steps, complete = until_interrupted(_check(case, variant, args, shard))
    if shard.rank:
        return 0 if complete else INTERRUPTED  # the first rank answers for all

    diagnosis = steps[-1][1] if steps else None
    results = [replace(result, waiver=settings.waiver(result.to_dict())) for result, _ in steps]
    rows = [result.to_dict() for result in results]
    # A waiver may be for another case, or for the check that --only leaves out.
    notes = [] if args.only or not complete else list(settings.naming(case.name).unused(rows))
    document = new_document(describe_machine(), rows, complete=complete, notes=notes)
    if diagnosis:
        document["results"][0]["diagnosis"] = diagnosis.to_dict()
    if args.json:
        print(to_json(document), end="")
    else:
        print(terminal(document), *([results[0], diagnosis] if diagnosis else results), sep="\n\n")
    if diagnosis and diagnosis.plan and args.save_plan:
        diagnosis.plan.save(args.save_plan)
    if not complete:
        return INTERRUPTED
    return exit_status(Verdict.PASS if result.waiver else result.verdict for result in results)


def _variant(args: argparse.Namespace) -> Variant:
    from halfproof.backends.plan import Plan

    plan = None
    if args.keep_fp32 or args.fp32_output:
        if args.plan:
            raise UsageError("Give either --plan, or --keep-fp32 and --fp32-output.")
        precision, mode = args.precision or "bf16", args.mode or "autocast"
        plan = Plan(precision, mode, args.keep_fp32, args.fp32_output)
    elif args.plan:
        plan = Plan.load(args.plan)
    precision = args.precision or (plan.precision if plan else "bf16")
    return Variant.of(precision, args.mode, args.backend, args.device, args.threads, plan)


def _case(args: argparse.Namespace) -> Case:
    from halfproof.commands.load_case import load_case

    if args.model.startswith("hf:"):
        return case_from_arguments(args.model.removeprefix("hf:"), args)
    if given := reproducing_arguments(args):
        raise UsageError(f"{given[0]} is for hf: models. {args.model} brings its own data.")
    return load_case(args.model)


def _check(
    case: Case, variant: Variant, args: argparse.Namespace, shard: Shard
) -> Iterator[tuple[Result, Diagnosis | None]]:
    """Each result as it is finished, with the diagnosis so far."""
    from halfproof.checks.accuracy import run_accuracy
    from halfproof.checks.reproduce import AnyResult, command
    from halfproof.checks.speed import run_speed
    from halfproof.diagnosis.diagnose import run_diagnosis

    def reproducible(result: AnyResult, **limits: object) -> AnyResult:
        model = [args.model, *reproducing_arguments(args)]
        return replace(result, reproduce=command(result, model, **limits))

    scoring, diagnosis, scored = replace(variant, threads=None), None, []
    if args.diagnose:
        diagnosis = run_diagnosis(case, scoring, args.max_drop, args.max_experiments, progress=True)
        scored = [diagnosis.result]
        if diagnosis.confirmation is not None:
            scored.append(diagnosis.confirmation)
            variant = replace(variant, plan=diagnosis.plan)
    elif args.only != "speed":
        scored = [run_accuracy(case, scoring, args.max_drop, progress=not shard.rank, shard=shard)]
    for result in scored:
        yield reproducible(result, max_drop=args.max_drop), diagnosis

    if args.only != "accuracy" and not shard.rank:
        print(f"Timing, for at most {args.budget:g} s", file=sys.stderr)
        speed = run_speed(case, variant, args.min_speedup, args.budget)
        diagnosis = diagnosis and replace(diagnosis, speed=speed)
        yield reproducible(speed, min_speedup=args.min_speedup, budget=args.budget), diagnosis
