"""Finds the column, or the JSON key, that holds the tokens, tags, text or label."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from halfproof.data.source import Column, Source


@dataclass(frozen=True)
class ColumnRole:
    """What a column is for, such as the text or the label, and how to find it in a header.

    Its methods take `chosen`: the name or number that the user gave with `option`, or None.
    """

    noun: str  # what messages call the column's values
    option: str  # the command-line option that picks the column
    names: tuple[str, ...]  # what people call this column
    preferred: tuple[str, ...] = ()  # names that win over those

    def matches(self, header: Sequence[str], chosen: Column) -> list[int]:
        """The columns with the chosen name, or with a usual one if no name was chosen."""
        if isinstance(chosen, str) and chosen in header and column_number(chosen) is None:
            return [index for index, name in enumerate(header) if name == chosen]
        names = [normalize_name(name) for name in header]
        if chosen is not None and column_number(chosen) is None:
            wanted = {normalize_name(str(chosen))}
        else:
            wanted = set(names) & set(self.preferred) or set(self.names)
        return [index for index, name in enumerate(names) if name in wanted]

    def find(
        self, source: Source, line: int, header: Sequence[str], width: int, chosen: Column
    ) -> int | None:
        """The index of the column that the option or the header points to, or None."""
        number = column_number(chosen)
        if number is not None:
            if not 0 < abs(number) <= width:
                problem = f"{self.option} is {number}, but the columns are 1 to {width}."
                raise source.error(line, problem)
            return number - 1 if number > 0 else width + number
        found = self.matches(header, chosen)
        if len(found) > 1:
            names = " or ".join(repr(header[index]) for index in found)
            raise source.error(line, f"the {self.noun} could be {names}. Give {self.option}.")
        if not found and chosen is not None:
            advice = f"There are {quote_names(header)}." if header else "Give its number."
            raise source.error(
                line, f"{self.option} is {chosen!r}, but nothing has that name. {advice}"
            )
        return found[0] if found else None

    def require(
        self, source: Source, line: int, header: Sequence[str], width: int, chosen: Column
    ) -> int:
        """The same as `find`, but raises where that returns None."""
        found = self.find(source, line, header, width, chosen)
        if found is None:
            among = quote_names(header) if header else f"the {width} columns"
            raise source.error(line, f"which of {among} is the {self.noun}? Give {self.option}.")
        return found


TOKEN = ColumnRole("token", "--token-column", ("token", "tokens", "word", "words", "form"))
TAG = ColumnRole(
    "tag", "--tag-column", ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags")
)
# A file of predictions often keeps the gold column too, which would be scored against itself.
_PREDICTIONS = tuple(
    f"{name}{what}{plural}"
    for name in ("pred", "predicted", "prediction", "y_pred")
    for what in ("", "_tag", "_label", "_class", "_value")
    for plural in ("", "s")
)
PREDICTED = ColumnRole("prediction", "--predicted-column", TAG.names, _PREDICTIONS)
TEXT = ColumnRole(
    "text",
    "--text-column",
    ("text", "sentence", "review", "content", "tweet", "document", "prompt", "turns"),
)
LABEL = ColumnRole(
    "label", "--label-column", ("label", "labels", "class", "sentiment", "target", "category")
)
SLICE = ColumnRole("slice", "--slice-column", ())
_TRUTH = ("gold", "truth", "ground_truth", "actual", "y_true", "true_label", "gold_label")
GOLD = ColumnRole("gold value", LABEL.option, (*LABEL.names, "value"), _TRUTH)

# These name either text of a pair: `text` is the first beside `text_pair`, and the second beside
# `query`.
_EITHER = ("text", "sentence", "content")
_FIRST = ("sentence1", "sentence_1", "question1", "text1", "text_a")
_SECOND = ("sentence2", "sentence_2", "question2", "text2", "text_b", "text_pair")
QUERY = ColumnRole(
    "query", "--query-column", _EITHER, ("query", "question", "premise", "anchor", *_FIRST)
)
DOCUMENT = ColumnRole(
    "document",
    "--document-column",
    _EITHER,
    ("document", "doc", "passage", "context", "positive", "answer", "hypothesis", *_SECOND),
)
# `score` is left out, because it is as often another ranker's output as a relevance.
PAIR_LABEL = replace(LABEL, names=(*LABEL.names, "gold_label", "relevance", "relevant", "grade"))

FILE = ColumnRole(
    "file's name",
    "it the name file_name",  # no option picks this column, and messages say "Give {option}."
    ("path", "file", "file_path", "audio_filepath"),
    ("file_name", "filename"),
)
# These are a fallback. Beside one of FILE's names, such a column more likely holds decoded audio.
AUDIO_FILE = replace(FILE, names=("audio", "audio_path", "wav", "wav_filename"), preferred=())
TRANSCRIPTION = ColumnRole(
    "transcription", TEXT.option, ("text", "sentence"), ("transcription", "transcript")
)

# The names of a column that identifies a row.
KEYS = ("id", "idx", "uid", "guid", "uuid", "qid", "file", "filename", "file_name", "path", "image")
ROW_NUMBERS = ("index", "unnamed_0")

# The names by which a header is told from an example. "positive" is more often a label.
_TABLE_ROLES = TEXT, GOLD, QUERY, DOCUMENT, PAIR_LABEL, FILE, TRANSCRIPTION
HEADER_NAMES = {name for role in _TABLE_ROLES for name in (*role.names, *role.preferred)}
HEADER_NAMES = (HEADER_NAMES | {*_PREDICTIONS, *KEYS, *ROW_NUMBERS}) - {"positive"}


def normalize_name(name: str) -> str:
    """Drops a name's case, padding and punctuation, so that "NER Tags" becomes "ner_tags"."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_")


def column_number(column: Column) -> int | None:
    """The number, if the user picked the column by number and not by name."""
    return int(str(column)) if re.fullmatch(r"-?[0-9]{1,9}", str(column)) else None


def quote_names(names: Sequence[str], most: int = 12) -> str:
    """The first `most` names, quoted and shortened for a message."""
    shown = [repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names[:most]]
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    return ", ".join(shown)
