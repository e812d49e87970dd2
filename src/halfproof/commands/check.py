"""Judge one model's accuracy and speed at one precision."""

from __future__ import annotations

import argparse
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING

from halfproof.choices import BACKENDS, MODES, PRECISIONS
from halfproof.commands.arguments import limit, positive
from halfproof.commands.hub_options import (
    add_hub_arguments,
    case_from_arguments,
    reproducing_arguments,
)
from halfproof.errors import UsageError
from halfproof.judge.verdicts import exit_status
from halfproof.report.document import new_document, to_json
from halfproof.variant import Variant

if TYPE_CHECKING:
    from halfproof.case import Case
    from halfproof.results import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="package.module:case, file.py:case or hf:NAME_OR_FOLDER")
    add("--precision", choices=PRECISIONS, help="default: the plan's, or bf16")
    add("--mode", choices=MODES, help="default: the plan's, or autocast")
    add("--backend", choices=BACKENDS, default="native", help="default: native")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--only", choices=("accuracy", "speed"), help="skip the other check")
    add("--max-drop", type=limit, default=0.01, help="0.01 (the default), or 1%% of FP32")
    add("--min-speedup", type=positive, default=1.0, help="default: 1")
    add("--threads", type=int, help="for the speed check; default: PyTorch's")
    add("--budget", type=positive, default=60.0, help="seconds for timing; default: 60")
    add("--json", action="store_true", help="print the results as JSON, and nothing else")

    add = parser.add_argument_group("plans").add_argument
    add("--plan", metavar="FILE", help="keep the modules that this plan names in FP32")
    add("--keep-fp32", action="append", default=[], metavar="MODULE", help="repeat it for more")
    add("--fp32-output", action="append", default=[], metavar="MODULE", help="do not cast back")
    add_hub_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from halfproof.measure.machine import describe_machine
    from halfproof.report.render import terminal

    variant = _variant(args)
    # Whatever the user's model prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="halfproof")  # the results carry these
        results = _check(_case(args), variant, args)
    document = new_document(describe_machine(), [r.to_dict() for r in results], complete=True)
    if args.json:
        print(to_json(document), end="")
    else:
        print(terminal(document), *results, sep="\n\n")
    return exit_status(result.verdict for result in results)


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


def _check(case: Case, variant: Variant, args: argparse.Namespace) -> list[Result]:
    from halfproof.checks.accuracy import run_accuracy
    from halfproof.checks.reproduce import command
    from halfproof.checks.speed import run_speed

    def reproducible(result: Result, **limits: object) -> Result:
        model = [args.model, *reproducing_arguments(args)]
        return replace(result, reproduce=command(result, model, **limits))

    results = []
    if args.only != "speed":
        accuracy = run_accuracy(case, replace(variant, threads=None), args.max_drop, progress=True)
        results.append(reproducible(accuracy, max_drop=args.max_drop))
    if args.only != "accuracy":
        print(f"Timing, for at most {args.budget:g} s", file=sys.stderr)
        speed = run_speed(case, variant, args.min_speedup, args.budget)
        results.append(reproducible(speed, min_speedup=args.min_speedup, budget=args.budget))
    return results
