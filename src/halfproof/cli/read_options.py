"""The options that say how to read a data file."""

import argparse
from collections.abc import Iterable
from typing import Any

from halfproof.data.source import FORMATS

READ_OPTIONS: dict[str, dict[str, Any]] = {
    "format": {"choices": FORMATS, "help": "default: from the file's name and the task"},
    "token_column": {
        "metavar": "COLUMN",
        "help": "the tokens' column or key; a COLUMN is a name, or a number from 1",
    },
    "tag_column": {"metavar": "COLUMN", "help": "the gold tags' column or key"},
    "tag_names": {
        "metavar": "NAME,...",
        "help": "for tags or labels stored as ids: their names in order, as in O,B-PER,I-PER",
    },
    "text_column": {"metavar": "COLUMN", "help": "the texts' column or key"},
    "query_column": {"metavar": "COLUMN", "help": "the column or key of a pair's first text"},
    "document_column": {"metavar": "COLUMN", "help": "the column or key of a pair's second text"},
    "label_column": {"metavar": "COLUMN", "help": "the gold labels' or numbers' column or key"},
    "slice_column": {
        "metavar": "COLUMN",
        "help": "the column or key of groups that must each be unharmed, such as the language",
    },
    "delimiter": {"metavar": "CHAR", "help": "what separates columns: a character, tab or space"},
    "encoding": {"help": "default: UTF-8, with or without a BOM"},
}


def add_read_arguments(parser: argparse.ArgumentParser, omit: Iterable[str] = ()) -> None:
    group = parser.add_argument_group("reading files")
    for name, settings in READ_OPTIONS.items():
        if name not in omit:
            group.add_argument(flag(name), **settings)


def given_read_options(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in READ_OPTIONS}
    return {name: value for name, value in values.items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
