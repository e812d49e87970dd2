"""A data file's text, and the options for reading it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from halfproof.data.tagging.ids import TagNames, names_by_id
from halfproof.errors import UsageError, require_one_of

FORMATS = ("conll", "conllu", "lines", "jsonl", "csv", "tsv", "text")
TAGGED_FORMATS = ("conll", "conllu", "lines")  # these always hold tokens and tags
MAX_FILE_BYTES = 128 * 2**20
_PART_BYTES = 16 * 2**20

Column = str | int | None  # a name, or a number counted from 1, or from the end if negative

_SUFFIXES = {
    ".conllu": "conllu",
    ".conllup": "conllu",
    ".csv": "csv",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".tsv": "tsv",
}
_JSON_START = re.compile(
    r'\s*(\[\s*)?(\[\s*"([^"\\\n]|\\.)*+"\s*,\s*)?\{\s*"[^"\n]*"\s*:'  # or spaCy's [text, {...
)
_DELIMITER_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The user's answers to what a file may leave unclear. Each has a command-line option."""

    format: str | None = None
    token_column: Column = None
    tag_column: Column = None
    tag_names: TagNames | None = None
    text_column: Column = None
    query_column: Column = None
    document_column: Column = None
    label_column: Column = None
    slice_column: Column = None
    delimiter: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if self.format is not None:
            require_one_of("format", self.format, FORMATS)
        if self.tag_names is not None:
            names_by_id(self.tag_names)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UsageError(
                f"--delimiter takes a character, tab or space, not {self.delimiter!r}."
            )

    @property
    def separator(self) -> str | None:
        """The delimiter as a character, where the user may have written `tab` or `space`."""
        return self.delimiter and _DELIMITER_NAMES.get(self.delimiter, self.delimiter)


@dataclass(frozen=True)
class Source:
    """A decoded data file, with the options for reading it.

    Every line of `text` ends in a line feed. Split it with `split("\\n")`: `splitlines` would also
    split at U+0085 and U+2028, which are part of a text.
    """

    path: Path
    text: str
    options: ReadOptions

    @classmethod
    def open(cls, path: str | Path, options: ReadOptions | None = None) -> Self:
        path = Path(path)
        return cls.of_bytes(path, _read_bytes(path), options or ReadOptions())

    @classmethod
    def of_bytes(cls, path: Path, data: bytes, options: ReadOptions) -> Self:
        text = _decode(path, data, options.encoding or "utf-8-sig")
        # On Windows, Python's csv module ends a row in \r\r\n unless it is told otherwise.
        source = cls(path, re.sub(r"\r\r\n|\r\n?", "\n", text), options)
        if "\0" in text:
            raise source.error(
                source.text.count("\n", 0, source.text.index("\0")) + 1,
                "there is a NUL byte. If this is text, give its --encoding, such as utf-16-le.",
            )
        if not text.strip():
            raise UsageError(f"{path} is empty.")
        return source

    @property
    def format(self) -> str | None:
        """The format that --format, the suffix or the first characters give, if any does."""
        named = self.options.format or _SUFFIXES.get(self.path.suffix.lower())
        return named or ("jsonl" if _JSON_START.match(self.text) else None)

    def error(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {line}: {problem}")


def open_sources(paths: Iterable[Path], options: ReadOptions) -> list[Source]:
    sources: dict[str, Source] = {}
    for path in paths:
        source = Source.open(path, options)
        # Counting examples twice would narrow the interval with no new evidence.
        earlier = sources.setdefault(source.text, source)
        if earlier is not source:
            raise UsageError(f"{source.path} repeats {earlier.path}. Give each file once.")
    return list(sources.values())


def open_in_parts(path: Path, options: ReadOptions) -> Iterator[Source]:
    """The file as one source, or as several if it is JSON Lines that is too large for one."""
    is_json_lines = path.suffix.lower() in (".jsonl", ".ndjson")
    if not (is_json_lines and path.is_file() and path.stat().st_size > MAX_FILE_BYTES):
        yield Source.open(path, options)
        return
    earlier_lines = 0
    with _opened(path) as file:
        while lines := file.readlines(_PART_BYTES):
            if any(map(bytes.strip, lines)):
                # Blank lines stand in for the earlier parts, so each line keeps its number.
                yield Source.of_bytes(path, b"\n" * earlier_lines + b"".join(lines), options)
            earlier_lines += len(lines)


def _read_bytes(path: Path) -> bytes:
    with _opened(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Use a sample.")
    return data


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _decode(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not {error.encoding} text. Give its --encoding, such "
            "as cp1252 or utf-16."
        ) from None
    except (LookupError, UnicodeError):
        raise UsageError(f"--encoding {encoding} is not a text encoding.") from None
