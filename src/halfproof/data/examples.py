"""The examples that the readers return. Each knows its line, so that messages can point to it."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class _InSlice:
    slice: str = field(default="", kw_only=True)  # its cell in the --slice-column


@dataclass(frozen=True, slots=True)
class Sentence(_InSlice):
    """One example for a tagger: its tokens, and a tag for each."""

    tokens: list[str]
    tags: list[str]
    path: Path
    lines: list[int]  # the line of each token
    spans: bool = False  # whether the file gave character spans, and not a tag for each token

    @property
    def line(self) -> int:
        return self.lines[0]

    @property
    def text(self) -> str:
        return " ".join(self.tokens)


@dataclass(frozen=True, slots=True)
class Text(_InSlice):
    text: str
    label: str  # "" where there is none
    path: Path
    line: int


@dataclass(frozen=True, slots=True)
class TextPair(_InSlice):
    query: str
    document: str
    label: str  # "" where there is none
    path: Path
    line: int

    @property
    def text(self) -> str:
        return f"{self.query} | {self.document}"


@dataclass(frozen=True, slots=True)
class Chat(_InSlice):
    messages: list[dict[str, Any]]  # at least one is the user's
    tools: list[Any] | None
    path: Path
    line: int

    @property
    def prompt_messages(self) -> list[dict[str, Any]]:
        """The conversation without the assistant's last answer."""
        last = max(index for index, each in enumerate(self.messages) if each["role"] != "assistant")
        return self.messages[: last + 1]

    @property
    def text(self) -> str:
        return str(self.prompt_messages[-1]["content"])


@dataclass(frozen=True, slots=True)
class Value:
    """One example's label or number, as it is written."""

    text: str
    line: int
    inputs: tuple[str, ...] = ()  # the texts that the model read, if the file has those


Example = Sentence | Text | TextPair | Chat


def whole_label(label: str) -> str:
    """Turns "1.0" back into "1". pandas and spreadsheets often save whole numbers that way."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)


def place(example: Example) -> str:
    """The example's file and line, for a message."""
    return f"{example.path}, line {example.line}"
