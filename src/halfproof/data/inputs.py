"""Reads the texts that a model is given, and tells whether a file has labels or tags for them."""

import re
from dataclasses import replace

from halfproof.data.columns import LABEL, QUERY, TAG, TEXT, TOKEN, ColumnRole, normalize_name
from halfproof.data.csv_rows import MIN_EVENNESS, evenness, sample_rows
from halfproof.data.examples import Sentence, Text
from halfproof.data.json_records import holds_json, records_in
from halfproof.data.non_text_formats import (
    refuse_fasttext,
    refuse_json_under_a_title,
    refuse_trec,
    refuse_xml,
)
from halfproof.data.source import TAGGED_FORMATS, Column, Source
from halfproof.data.table import holds_table, read_table
from halfproof.data.tagging.jsonl import read_json_tokens
from halfproof.data.tagging.read import (
    has_chunk_tags,
    read_as_written,
    read_sentences,
    require_examples,
)
from halfproof.data.tagging.spans import span_key, words_in
from halfproof.data.tagging.word_tag import holds_word_tags
from halfproof.data.text_columns import (
    labelled_texts_in,
    starts_with_a_name,
    text_columns,
    texts_in,
)
from halfproof.errors import UsageError

_ID = re.compile(r"|(.*_)?id|idx|index|unnamed_0")  # pandas leaves its index without a name


def read_labelled_texts(source: Source) -> list[Text]:
    return labelled_texts_in(read_table(source))


def read_texts(source: Source) -> list[Text]:
    """Reads documents for a language model. A plain text file is one document."""
    options = source.options
    if source.format in TAGGED_FORMATS:
        sentences = read_as_written(source, TAG)
        texts = [Text(each.text, "", each.path, each.line) for each in sentences if each.text]
        return require_examples(source, texts)
    is_table = source.format or options.text_column or options.delimiter or holds_json(source)
    if is_table and source.format != "text":
        return texts_in(read_table(source), TEXT, options.text_column)
    refuse_fasttext(source)
    return [Text(source.text.rstrip(), "", source.path, 1)]


def read_inputs(source: Source) -> list[Text]:
    """Reads texts with no labels. A plain text file has one on each line."""
    return read_inputs_as(source, TEXT, None)


def read_inputs_as(source: Source, role: ColumnRole, chosen: Column) -> list[Text]:
    """`read_inputs` for a file of queries or of documents. `chosen` is that role's column."""
    if source.format in TAGGED_FORMATS:
        return read_texts(source)
    if not holds_json(source):
        refuse_json_under_a_title(source)
    if source.format is None and _is_tagged(source):
        return [Text(each.text, "", each.path, each.line) for each in read_sentences(source)]
    # A file of queries is read as plain texts, because its messages must not advise
    # --query-column: that option alone would ask for pairs.
    if chosen is None and (source.options.text_column is not None or role is QUERY):
        role = TEXT
        chosen = source.options.text_column
    source = replace(source, options=replace(source.options, text_column=chosen))
    if holds_table(source):
        return texts_in(read_table(source), role, chosen)
    refuse_xml(source)
    refuse_trec(source)
    refuse_fasttext(source)
    lines = enumerate(map(str.strip, source.text.split("\n")), 1)
    texts = [Text(text, "", source.path, line) for line, text in lines if text]
    if source.format is None and starts_with_a_name([each.text for each in texts]):
        raise source.error(
            texts[0].line,
            f"{texts[0].text!r:.60} is one word above sentences. If it is a header, give it as "
            f"{role.option}. If it is an example, give --format text.",
        )
    return texts


def read_words(source: Source) -> list[Sentence]:
    """Reads input for a tagger with no gold tags, so every tag is "".

    The tokens are the file's own if it has any. Otherwise its texts are split into words.
    """
    chosen = source.options.token_column
    if holds_tags(source):
        found = read_sentences(source)
    elif holds_json(source) and TOKEN.matches(read_table(source).header, chosen):
        found = read_json_tokens(source)
    else:
        found = [_as_words(text) for text in read_inputs(source)]
    require_examples(source, found)
    return [replace(each, tags=[""] * len(each.tokens)) for each in found]


def _as_words(text: Text) -> Sentence:
    words = words_in(text.text)
    return Sentence(words, [], text.path, [text.line] * len(words), slice=text.slice)


def holds_labels(source: Source) -> bool:
    """Whether a classifier's file has labels.

    It does if a column is named as a label. In a CSV or TSV of two columns, the one beside the
    text is the label unless it is an id. In doubt the answer is yes, because the reader of labels
    then names the option that settles it, where a no would silently drop them.
    """
    if source.options.label_column is not None:
        return True
    if not holds_table(source):
        return False
    table = read_table(source)
    if LABEL.matches(table.header, None):
        return True
    has_slices = source.options.slice_column is not None
    if table.width == 1 or len(text_columns(table)) + has_slices >= table.width:
        return False
    if not table.header:
        return True
    has_id = any(_ID.fullmatch(normalize_name(name)) for name in table.header)
    # JSON often has one more key, such as "source", and names its label if it has one.
    return table.width == 2 and not has_id and not holds_json(source)


def holds_tags(source: Source) -> bool:
    """Whether a tagger's file has gold tags. In doubt the answer is yes, as in `holds_labels`."""
    options = source.options
    if holds_json(source) and options.tag_column is None:
        header = read_table(source).header
        if not header:
            return False
        return bool(TAG.matches(header, None) or span_key(source, records_in(source), TAG))
    if options.tag_column is not None or options.token_column is not None:
        return True
    if source.format == "text":
        return False
    if source.format in TAGGED_FORMATS:
        return True
    if _is_tagged(source):
        return True
    if not holds_table(source):
        return evenness(sample_rows(source, " ")) >= MIN_EVENNESS
    try:
        header = read_table(source).header
    except UsageError:
        return True  # a column file need not be a table, and its reader says what is wrong
    is_of_texts = TEXT.matches(header, options.text_column) or options.text_column is not None
    return not is_of_texts or any(role.matches(header, None) for role in (TAG, TOKEN))


def _is_tagged(source: Source) -> bool:
    refuse_xml(source)  # its closing tags would pass for word/tag pairs
    if holds_json(source):
        return False
    return has_chunk_tags(source) or holds_word_tags(source)
