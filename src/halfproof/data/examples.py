"""What the readers return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Sentence:
    tokens: list[str]
    tags: list[str]
    path: Path
    lines: list[int]  # of each token
    spans: bool = False  # whether the file marks stretches of a text, and not tokens

    @property
    def line(self) -> int:
        return self.lines[0]

    @property
    def text(self) -> str:
        return " ".join(self.tokens)


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    label: str  # "" where none was asked for
    path: Path
    line: int


@dataclass(frozen=True, slots=True)
class Value:
    """One example's label or number, as it is written."""

    text: str
    line: int
    key: str | None = None  # its id, if the file has those


Example = Sentence | Text


def place(example: Example) -> str:
    return f"{example.path}, line {example.line}"
