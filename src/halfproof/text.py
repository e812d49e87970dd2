"""Text for a terminal: wrapped to its width, and with control characters made harmless."""

import re
import shutil
import unicodedata
from textwrap import fill, indent
from typing import Any, TextIO

MAX_WIDTH = 100  # longer lines are hard to read, however wide the terminal is
_MIN_WIDTH = 40
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelt with them


def printable(text: str) -> str:
    """One line, with control characters written as Python's escapes."""
    if text.isprintable():
        return text
    return "".join(
        char if _is_inert(char) else ascii(char)[1:-1] for char in text.replace("\n", " ")
    )


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def terminal_width() -> int:
    """The width to wrap to. It is `MAX_WIDTH` when the output goes to a file or a pipe."""
    columns = shutil.get_terminal_size(fallback=(MAX_WIDTH, 24)).columns
    return max(_MIN_WIDTH, min(columns, MAX_WIDTH))


def wrap(text: str, width: int | None) -> str:
    """Makes the text printable, and wraps each of its lines unless `width` is None.

    The rest of a wrapped line is indented. A long word, such as a path, is never split.
    """
    lines = printable_lines(text).split("\n")
    if width is None:
        return "\n".join(lines)
    wrapped = []
    for line in lines:
        margin = len(line) - len(line.lstrip(" "))
        wrapped.append(
            fill(
                line,
                width,
                subsequent_indent=" " * (margin + 2),
                break_long_words=False,
                break_on_hyphens=False,
            )
        )
    return "\n".join(wrapped)


def code_block(code: str) -> str:
    """Python for a terminal: indented, and never wrapped, so that it can be copied."""
    return indent(printable_lines(code), "    ")


def literal(text: str) -> str:
    """The text as a Python string literal, in double quotes where that needs no escape."""
    quoted = repr(str.__str__(text))
    return quoted if '"' in text or "'" in text else f'"{quoted[1:-1]}"'


def spreadsheet_cell(text: str) -> str:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    printed = printable_lines(text)
    return f"'{printed}" if re.match(r"\s*[-=+@]", text) else printed


def _is_inert(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


class EscapingStream:
    """Stands in for a text stream, and lets no control character through but the newline."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable_lines(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
