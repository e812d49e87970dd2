"""The options of `halfproof check` for a Hugging Face model."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from halfproof.candidates import backend_named
from halfproof.cli.read_options import add_read_arguments, flag, given_read_options
from halfproof.errors import UsageError
from halfproof.record.arguments import positive

if TYPE_CHECKING:
    from halfproof.tasks.case import Case

Loaded = TypeVar("Loaded")

_COUNT = {"type": int, "metavar": "N"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "data": {
        "action": "append",
        "metavar": "PATH",
        "help": "the examples to judge the model on; repeat it to pool several files",
    },
    "revision": {"help": "a commit, tag or branch of a model on the hub; default: main"},
    "task": {"help": "the one job to judge; default: those that the model's configuration implies"},
    "documents": {
        "action": "append",
        "metavar": "FILE",
        "help": "what an embedder searches; default: the other texts of --data",
    },
    "qrels": {
        "action": "append",
        "metavar": "FILE",
        "help": "BEIR's or TREC's relevances, which name the ids of --data and --documents",
    },
    "fp32_index": {
        "action": "store_true",
        "default": None,
        "help": "embed only the queries in low precision, and search FP32's documents",
    },
    "no_labels": {
        "action": "store_true",
        "default": None,
        "help": "judge by FP32's own answers, whatever labels the data has",
    },
    "label_map": {
        "action": "append",
        "metavar": "FROM=TO,...",
        "help": "rename the model's labels or the file's; MISC=O drops a type",
    },
    "batch_size": _COUNT
    | {
        "help": "examples in a batch; default: 256 tokens of text, 8 prompts, 8 images to "
        "classify, 1 image to detect in, or 1 clip"
    },
    "max_length": _COUNT | {"help": "tokens that the model sees at once; default: by the task"},
    "max_prompts": _COUNT | {"help": "how many prompts to generate from; default: 64"},
    "max_new_tokens": _COUNT | {"help": "tokens to generate for each prompt; default: 64"},
    "max_kl": {
        "type": positive,
        "help": "the limit on generation's KL divergence from FP32; default: 0.005",
    },
}


def add_hub_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("hf: models")
    for name, settings in _OPTIONS.items():
        group.add_argument(flag(name), **settings)
    add_read_arguments(parser)


def default_mode(args: argparse.Namespace) -> str | None:
    """The mode when none is given. It is "pretrained" for hub models, since that is how they ship.

    A plan, a candidate or a backend with a mode of its own overrides that.
    """
    if not args.model.startswith("hf:") or args.plan or args.candidate:
        return None
    return None if backend_named(args.backend).own_mode else "pretrained"


def jobs_of(
    args: argparse.Namespace, load: Callable[[str], Loaded], can_generate: bool = True
) -> Sequence[tuple[Case | Loaded, list[str]]]:
    """The case for each of the model's jobs, with the options that would run only that job.

    load: loads a model whose address does not start with hf:.
    """
    if args.model.startswith("hf:"):
        return cases_from_arguments(args.model.removeprefix("hf:"), args, can_generate)
    given = reproducing_arguments(args)
    if given:
        raise UsageError(f"{given[0]} is for hf: models. {args.model} brings its own data.")
    return [(load(args.model), [])]


def cases_from_arguments(
    model: str, args: argparse.Namespace, can_generate: bool = True
) -> list[tuple[Case, list[str]]]:
    """`jobs_of` for a Hugging Face model."""
    if not args.data:
        raise UsageError(f"hf:{model} needs examples to be judged on. Give --data FILE.")
    from halfproof.hub.case import hub_jobs, unread_options

    options: dict[str, Any] = _given(args) | {"label_map": ",".join(args.label_map or ())}
    jobs = hub_jobs(model, options.pop("data"), **options)
    if len(jobs) == 1:
        _, build = jobs[0]
        return [(build(), reproducing_arguments(args))]
    cases = []
    for kind, build in jobs:
        if kind.task == "generation" and not can_generate:
            continue
        case = build()
        if not can_generate:
            note = "generation is not judged, since an exported file has no generate."
            case = replace(case, notes=[*case.notes, note])
        words = reproducing_arguments(args, omit=unread_options([kind]))
        cases.append((case, [*words, "--task", kind.task]))
    return cases


def reproducing_arguments(args: argparse.Namespace, omit: Collection[str] = ()) -> list[str]:
    """The hub and reading options that were given, as unquoted words for a command line."""
    words = []
    for name, given in _given(args).items():
        if name in omit:
            continue
        values = given if isinstance(given, list) else [given]
        for value in values:
            if value is True:
                words.append(flag(name))
            elif str(value).startswith("-"):  # or argparse would take it for an option
                words.append(f"{flag(name)}={value}")
            else:
                words += [flag(name), str(value)]
    return words


def _given(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None}
    return options | given_read_options(args)
