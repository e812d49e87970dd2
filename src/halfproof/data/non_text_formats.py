"""Refuses XML, TREC and fastText files, whose lines would otherwise pass for texts.

A model runs on markup or ids without complaint, and the verdict would say nothing about real text.
"""

import re

from halfproof.data.source import Source

_SAMPLED_LINES = 200
_XML_START = re.compile(r"\s*<(\?xml|!doctype|!--|([a-z][\w:.-]*)[\s>])", re.IGNORECASE)
_XML_LINE = re.compile(r"</?[a-zA-Z].*>")
_JSON_LINE = re.compile(r'[\[{ ]*"[^"]*" ?: ?(["\[{\d-]|true|false|null).*')
_FASTTEXT = re.compile(r"__label__\S+ .+|.+\s__label__\S+")
_TREC = re.compile(
    r"""
    \S+ \s Q?0 \s \S+ \s -?[\d.]+ (\s -?\d\S* \s \S+)?  # query 0 document grade, or a run's six
    | \S+ \s [\d.]+ \s [^\s\d]*\d\S* \s -?\d+           # with a round of judging for the 0
    | [^\s\d]*\d\S* \s [^\s\d]*\d\S* \s \d+             # query document grade
    """,
    re.VERBOSE,
)


def refuse_xml(source: Source) -> None:
    start = _XML_START.match(source.text)
    if start is None:
        return
    root = start[2]
    is_whole = root is None or source.text.rstrip().endswith(f"</{root}>")
    if is_whole or source.path.suffix.lower() == ".xml" or most_lines_match(source, _XML_LINE):
        _refuse(source, "this is XML or HTML. Save its examples as CSV or JSON Lines.")


def refuse_trec(source: Source) -> None:
    if most_lines_match(source, _TREC):
        _refuse(
            source,
            "this is a TREC relevance or run file, which has ids and no texts. Give a table of "
            "query, document and label, or give an embedder its relevance file as --qrels.",
        )


def refuse_fasttext(source: Source) -> None:
    if most_lines_match(source, _FASTTEXT):
        _refuse(
            source,
            "this is fastText's format, so the model would read each __label__ as text. Save it "
            "as CSV or JSON Lines, with a text and a label.",
        )


def refuse_json_under_a_title(source: Source) -> None:
    if most_lines_match(source, _JSON_LINE):
        _refuse(source, "most lines are JSON, but the first is not. Remove what is not JSON.")


def most_lines_match(source: Source, pattern: re.Pattern[str]) -> bool:
    lines = source.text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    lines = [" ".join(line[:1000].split()) for line in lines if line.strip()]
    return 2 * sum(pattern.fullmatch(line) is not None for line in lines) > len(lines)


def _refuse(source: Source, problem: str) -> None:
    """Raises, unless the user has said what the file holds with --format."""
    if source.options.format is None:
        raise source.error(1, f"{problem} If each line is a text as it stands, give --format text.")
