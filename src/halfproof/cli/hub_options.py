"""The options of `halfproof check` for a Hugging Face model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from halfproof.candidates import backend_named
from halfproof.cli.read_options import add_read_arguments, flag, given_read_options
from halfproof.errors import UsageError

if TYPE_CHECKING:
    from halfproof.tasks.case import Case


def add_hub_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hf: models")
    group.add_argument(
        "--data", action="append", metavar="FILE", help="examples to judge on; repeat it to pool"
    )
    group.add_argument("--task", help="the job to judge; default: from the model's configuration")
    group.add_argument(
        "--label-map",
        action="append",
        metavar="FROM=TO,...",
        help="rename the model's labels or the file's; MISC=O drops a type",
    )
    group.add_argument(
        "--batch-size", type=int, metavar="N", help="default: as many examples as fill 256 tokens"
    )
    group.add_argument(
        "--max-length",
        type=int,
        metavar="N",
        help="tokens in a window; default: the model's limit, and at most 512 for a language model",
    )
    add_read_arguments(parser)


def default_mode(args: argparse.Namespace) -> str | None:
    """Hub models ship as from_pretrained loads them. A plan or a backend may have its own way."""
    if not args.model.startswith("hf:") or args.plan or args.candidate:
        return None
    return None if backend_named(args.backend).own_mode else "pretrained"


def case_from_arguments(model: str, args: argparse.Namespace) -> Case:
    if not args.data:
        raise UsageError(f"hf:{model} needs examples to be judged on. Give --data FILE.")
    from halfproof.hub.case import hub_case

    return hub_case(
        model,
        args.data,
        task=args.task,
        label_map=",".join(args.label_map or ()),
        batch_size=args.batch_size,
        max_length=args.max_length,
        **given_read_options(args),
    )


def reproducing_arguments(args: argparse.Namespace) -> list[str]:
    """The options that were given, as unquoted words. Empty when there were none."""
    given = [("data", path) for path in args.data or ()]
    given += [("label_map", pairs) for pairs in args.label_map or ()]
    given += [("task", args.task), ("batch_size", args.batch_size), ("max_length", args.max_length)]
    words = []
    for name, value in [*given, *given_read_options(args).items()]:
        if str(value).startswith("-"):  # or argparse would take it for an option
            words.append(f"{flag(name)}={value}")
        elif value is not None:
            words += [flag(name), str(value)]
    return words
