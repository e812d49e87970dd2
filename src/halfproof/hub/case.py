"""A Hugging Face model and data files to a case."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from halfproof.data.examples import place
from halfproof.data.read import read_labelled_texts, read_sentences, read_texts
from halfproof.data.source import ReadOptions, Source
from halfproof.errors import UsageError
from halfproof.hub.batches import collate, group_by_length, timed_first
from halfproof.hub.checkpoint import Checkpoint
from halfproof.hub.encoder import Encoded, Encoder
from halfproof.hub.labels import match_classes, match_tags, parse_label_map
from halfproof.hub.tasks import WindowedClassification, WindowedTagging
from halfproof.tasks.base import Task
from halfproof.tasks.case import Case
from halfproof.tasks.language_model import LanguageModel

PathName = str | PathLike[str]


def hub_case(
    name_or_folder: PathName,
    data_paths: PathName | Iterable[PathName],
    *,
    label_map: Mapping[Any, Any] | str | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    name: str | None = None,
    reference: Mapping[str, float] | None = None,
    **read_options: Any,
) -> Case:
    """Loads a token classifier, a text classifier or a causal language model, and its data.

    label_map: renames the model's labels or the data's. `{"MISC": "O"}` drops a type.
    batch_size: by default, as many examples as fill 256 tokens.
    max_length: the tokens in one window. Longer examples take several.
    read_options: format, token_column, tag_column, tag_names, text_column, label_column,
        delimiter and encoding.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"--batch-size must be 1 or more, not {batch_size}.")
    if isinstance(label_map, str):
        label_map = parse_label_map(label_map)
    renames = {str(old): str(new) for old, new in (label_map or {}).items()}
    sources = _open(data_paths, ReadOptions(**read_options))

    location = fspath(name_or_folder)
    checkpoint = Checkpoint.find(
        str(Path(location).expanduser()) if location[:2] == "~/" else location
    )
    causal = checkpoint.head == "CausalLM"
    encoder = Encoder(checkpoint.tokenizer(), checkpoint.config, max_length, causal)
    task, examples = _encode(checkpoint, encoder, sources, renames)
    groups, timed_batches = timed_first(group_by_length(examples, batch_size))
    # Padding on the left would move the positions that a tagger or a language model sees.
    side = encoder.tokenizer.padding_side if checkpoint.config.model_type == "xlnet" else "right"
    return Case(
        name or location,
        model=checkpoint.model(encoder.pad_id),
        data=[collate(group, encoder.pad_id, side) for group in groups],
        task=task,
        reference=reference,
        timed_batches=timed_batches,
        example_text=partial(_describe, [each for g in groups for each in g], encoder, causal),
    )


def _open(data_paths: PathName | Iterable[PathName], options: ReadOptions) -> list[Source]:
    paths = [data_paths] if isinstance(data_paths, str | PathLike) else list(data_paths)
    if not paths:
        raise UsageError("There are no data files.")
    sources: dict[str, Source] = {}
    for path in paths:
        source = Source.open(Path(path), options)
        # Counting examples twice would narrow the interval with no new evidence.
        if (earlier := sources.setdefault(source.text, source)) is not source:
            raise UsageError(f"{source.path} repeats {earlier.path}. Give each file once.")
    return list(sources.values())


def _encode(
    checkpoint: Checkpoint, encoder: Encoder, sources: list[Source], renames: dict[str, str]
) -> tuple[Task, Iterable[Encoded]]:
    if checkpoint.head == "TokenClassification":
        sentences = [sentence for source in sources for sentence in read_sentences(source)]
        places = {tag: place(each) for each in reversed(sentences) for tag in each.tags}
        labels = match_tags(checkpoint.labels, places, renames)
        return WindowedTagging(labels.names), encoder.tagged(sentences, labels.ids)
    if checkpoint.head == "SequenceClassification":
        texts = [text for source in sources for text in read_labelled_texts(source)]
        places = {text.label: place(text) for text in reversed(texts)}
        labels = match_classes(checkpoint.labels, places, renames)
        return WindowedClassification(labels.names), encoder.labelled(texts, labels.ids)
    if renames:
        raise UsageError(f"{checkpoint.name} is a language model. It has no labels to map.")
    blocks = list(encoder.blocks([text for source in sources for text in read_texts(source)]))
    if not blocks:
        raise UsageError("No text has a second token to predict.")
    return LanguageModel(shift=True), blocks


def _describe(stream: Sequence[Encoded], encoder: Encoder, causal: bool, position: int) -> str:
    """Grouping by length loses the file's order, so the text comes with its place."""
    example, source = stream[position], stream[position].source
    if causal:
        return f"{source.path.name}: {encoder.tokenizer.decode(example.windows[0])}"
    return f"{source.path.name}:{source.line}: {source.text}"
