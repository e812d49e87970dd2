"""Reads a file as the kind of example that a task needs."""

from dataclasses import replace
from typing import TypeVar

from halfproof.data.chunks import has_positions, position_first, split_tag
from halfproof.data.columns import TAG, Role
from halfproof.data.conll import read_conll
from halfproof.data.examples import Sentence, Text, whole_label
from halfproof.data.ids import names_by_id, tag_id
from halfproof.data.jsonl import read_json_sentences, read_json_texts
from halfproof.data.lines import holds_lines, read_lines
from halfproof.data.slashes import holds_slashes, read_slashes
from halfproof.data.source import Source
from halfproof.data.tables import read_table
from halfproof.errors import UsageError

T = TypeVar("T")


def read_sentences(source: Source, role: Role = TAG) -> list[Sentence]:
    """Tokens and their tags. With the role PREDICTED the tokens may be missing.

    A tag is spelled with its position first. An id stays one unless the options name it.
    """
    _refuse(source, ("text",), "tags")
    sentences = _at_least_one(source, _tagged(source, role))
    spelling = _spelling(source, first_lines(sentences), role)
    for sentence in sentences:
        sentence.tags[:] = [spelling[tag] for tag in sentence.tags]
    if role is TAG and not any(token for sentence in sentences for token in sentence.tokens):
        raise source.error(sentences[0].line, "every token is empty. Check --token-column.")
    return sentences


def read_labelled_texts(source: Source) -> list[Text]:
    _refuse(source, ("text", "conll", "conllu", "lines"), "labelled texts")
    read = read_json_texts if source.format == "jsonl" else read_table
    texts = _at_least_one(source, read(source, labelled=True))
    for text in texts:
        if not text.text or not text.label:
            missing = "label" if text.text else "text"
            raise source.error(
                text.line, f"the {missing} is missing. Fix the row, or check --{missing}-column."
            )
    return [replace(text, label=whole_label(text.label)) for text in texts]


def read_texts(source: Source) -> list[Text]:
    """Documents with no labels. A plain text file is one document."""
    options = source.options
    if source.format == "jsonl":
        texts = read_json_texts(source, labelled=False)
    elif source.format in ("conll", "conllu", "lines"):
        texts = [Text(each.text, "", each.path, each.line) for each in _tagged(source, TAG)]
    elif source.format in ("csv", "tsv") or options.text_column or options.delimiter:
        texts = read_table(source, labelled=False)
    else:
        texts = [Text(source.text.rstrip(), "", source.path, 1)]
    return _at_least_one(source, [text for text in texts if text.text])


def first_lines(sentences: list[Sentence]) -> dict[str, int]:
    """Each tag, and the line on which it first appears."""
    found: dict[str, int] = {}
    for sentence in sentences:
        for tag, line in zip(sentence.tags, sentence.lines, strict=True):
            found.setdefault(tag, line)
    return found


def _tagged(source: Source, role: Role) -> list[Sentence]:
    if source.format == "jsonl":
        return read_json_sentences(source, role)
    if holds_slashes(source):
        return read_slashes(source)
    if source.format == "lines" or (
        source.format not in ("conll", "conllu") and holds_lines(source)
    ):
        return read_lines(source, role)
    return read_conll(source, role)


def _refuse(source: Source, formats: tuple[str, ...], wanted: str) -> None:
    if source.format in formats:
        raise source.error(1, f"the format {source.format} has no {wanted}. Check --format.")


def _at_least_one(source: Source, examples: list[T]) -> list[T]:
    if not examples:
        raise UsageError(f"{source.path} holds no examples.")
    return examples


def _spelling(source: Source, lines: dict[str, int], role: Role) -> dict[str, str]:
    """Checks the file's tags, and gives the name by which each is scored."""
    if "" in lines:
        raise source.error(lines[""], f"a tag is missing. Fix it, or check {role.option}.")
    names = position_first([named(source, tag, line) for tag, line in lines.items()])
    spaced = [line for tag, line in lines.items() if " " in tag or "\x02" in tag]
    if has_positions(names):
        for name, line in zip(names, lines.values(), strict=True):
            try:
                split_tag(name)
            except UsageError as error:
                raise source.error(line, f"{error} Fix it, or check {role.option}.") from None
    elif 2 * len(spaced) > len(names) and source.format not in ("conll", "conllu", "jsonl"):
        raise source.error(
            spaced[0],
            "most tags are several words. If a line is a sentence, give --format lines. If it is a "
            "token, give --format conll.",
        )
    return dict(zip(lines, names, strict=True))


def named(source: Source, tag: str, line: int) -> str:
    if source.options.tag_names is None or (number := tag_id(tag)) is None:
        return tag
    names = names_by_id(source.options.tag_names)
    if number not in names:
        raise source.error(
            line, f"--tag-names has no name for {tag}, only for {min(names)} to {max(names)}."
        )
    return names[number]
