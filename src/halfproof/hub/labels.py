"""Brings a model's labels and a file's to the same names, or says how they differ."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from halfproof.data.columns import quote_names
from halfproof.data.tagging.chunks import position_first
from halfproof.data.tagging.ids import ASK_FOR_NAMES, tag_id
from halfproof.errors import UsageError
from halfproof.tasks.base import UNLABELLED

_POSITIONED = re.compile(r"([BIESLUM]-)(.+)")
_MOST_OFFERED = 40


@dataclass(frozen=True)
class Labels:
    """The labels that a case is scored on.

    `names` starts with the model's outputs, renamed. Labels that only the data has follow.
    """

    names: list[str]
    ids: dict[str, int]  # by the label as the file spells it


def parse_label_map(text: str) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in filter(str.strip, text.split(",")):
        old, _, new = (part.strip() for part in pair.partition("="))
        if not old or not new or "=" in new:
            raise UsageError(f"--label-map takes FROM=TO pairs, such as MISC=O, not {pair!r}.")
        if mapping.setdefault(old, new) != new:
            raise UsageError(f"--label-map renames {old!r} twice.")
    return mapping


def match_tags(model: Sequence[str], data: Mapping[str, str], renames: Mapping[str, str]) -> Labels:
    """Matches a tagger's tags with a file's, or raises with a --label-map that would.

    data: each of the file's tags, with the place where it first appears.
    """
    model = position_first(model)
    known = {name for tag in (*model, *data) for name in (tag, _type(tag))}
    renames = {
        old if old in known else position_first([old])[0]: new for old, new in renames.items()
    }
    _require_known(renames, known | {_type(new) for old, new in renames.items() if _is_id(old)})
    outputs = _renamed_tags(model, renames)
    gold = dict(zip(data, _renamed_tags(list(data), renames), strict=True))
    _require_names(model, outputs, gold, data, renames)
    predicted = dict.fromkeys(_type(tag) for tag in outputs if tag != "O")
    places = {_type(gold[tag]): data[tag] for tag in reversed(gold) if gold[tag] != "O"}
    if not places:
        raise UsageError("Every tag in the data is O, so there is nothing to get right.")

    kept = {old for old, new in renames.items() if old == new}
    model_only = [name for name in predicted if name not in places and name not in kept]
    data_only = [name for name in sorted(places) if name not in predicted and name not in kept]
    if model_only or data_only:
        offer = _pairs_by_spelling(data_only, model_only)
        unpaired = [name for name in model_only if name not in offer.values()]
        advice = "NAME=O drops a type; NAME=NAME keeps it and counts it wrong.\n"
        if offer or places.keys() & predicted:
            offer |= {name: "O" for name in data_only + unpaired if name not in offer}
            advice += "To score what they share"
        else:
            offer = dict.fromkeys(data_only, "?")
            advice += "To say which is which"
        raise _mismatch(model_only, data_only, places, advice, {**renames, **offer})
    return _labels(outputs, gold)


def match_classes(
    model: Sequence[str], data: Mapping[str, str], renames: Mapping[str, str]
) -> Labels:
    """Matches a classifier's labels with a file's, as `match_tags` does for tags.

    Case does not matter. Whole numbers are the model's ids, unless its own labels are numbers.
    """
    _require_known(renames, {*model, *data})
    outputs = [renames.get(name, name) for name in model]
    gold = {label: renames.get(label, label) for label in data}
    if len(set(outputs)) < 2:
        raise UsageError("--label-map leaves the model one class, so it could never be wrong.")
    known = {name.casefold(): name for name in outputs}
    unnamed = [name for name in gold.values() if name.casefold() not in known]
    if _are_ids(unnamed, outputs) and not any(name.isdecimal() for name in outputs):
        known |= {str(index): name for index, name in enumerate(outputs)}
    gold = {
        label: name if name in outputs else known.get(name.casefold(), name)
        for label, name in gold.items()
    }

    places = {name: data[label] for label, name in reversed(gold.items())}
    data_only = [
        name for name in sorted(places) if name not in outputs and renames.get(name) != name
    ]
    if data_only:
        model_only = [name for name in dict.fromkeys(outputs) if name not in places]
        offer = dict.fromkeys(data_only, "?") | _pairs_by_spelling(data_only, model_only)
        advice = f"The model has {quote_names(outputs)}. To say which is which"
        if len(data_only) == len(places):
            advice = f"If these are not labels, give --no-labels.\n{advice}"
        raise _mismatch(model_only, data_only, places, advice, {**renames, **offer})
    return _labels(outputs, gold)


def own_tags(model: Sequence[str], renames: Mapping[str, str]) -> Labels:
    """The model's own tags, for data that has none."""
    model = position_first(model)
    named = {_type(new) for old, new in renames.items() if _is_id(old)}
    _require_known(renames, {name for tag in model for name in (tag, _type(tag))} | named)
    outputs = _renamed_tags(model, renames)
    _require_names(model, outputs, {}, {}, renames)
    return Labels(outputs, {"": UNLABELLED})


def own_classes(model: Sequence[str], renames: Mapping[str, str]) -> Labels:
    """The model's own classes, for data that has no labels."""
    return Labels(match_classes(model, {}, renames).names, {"": UNLABELLED})


def _labels(outputs: list[str], gold: Mapping[str, str]) -> Labels:
    names = outputs + sorted(set(gold.values()) - set(outputs))
    return Labels(names, {label: names.index(name) for label, name in gold.items()})


def _type(tag: str) -> str:
    found = _POSITIONED.fullmatch(tag)
    return found[2] if found else tag


def _renamed_tags(tags: Sequence[str], renames: Mapping[str, str]) -> list[str]:
    """Renames whole tags and then types, so that `--label-map 3=B-MISC,MISC=O` drops the 3s."""
    whole_tags = position_first([renames.get(tag, tag) for tag in tags])
    renamed = []
    for old, tag in zip(tags, whole_tags, strict=True):
        found = _POSITIONED.fullmatch(tag)
        if found and (old == tag or _is_id(old)):
            position, old_type = found.groups()
            new_type = renames.get(old_type, old_type)
            tag = "O" if new_type == "O" else position + _type(new_type)
        renamed.append(tag)
    return renamed


def _require_names(
    model: Sequence[str],
    outputs: list[str],
    gold: Mapping[str, str],
    places: Mapping[str, str],
    renames: Mapping[str, str],
) -> None:
    """Raises if a tag of the file's or the model's is still an id.

    A file's ids are never taken for the model's, since the two orders so often differ.
    """
    unnamed = [old for old, new in zip(model, outputs, strict=True) if _is_id(new)]
    ids = [old for old, new in gold.items() if _is_id(new)]
    if ids:
        problem = f"{places[ids[0]]}: the tag {ids[0]} is an id. {ASK_FOR_NAMES}"
        if not unnamed and _are_ids(ids, model):
            offer = _as_option({**renames, **{tag: outputs[int(tag)] for tag in ids}})
            problem += f"\nOnly if you know that they are the model's ids, use:  {offer}"
        raise UsageError(problem)
    if unnamed:
        offer = _as_option({**renames, **dict.fromkeys(unnamed, "?")})
        raise UsageError(f"The model's outputs have no names. To give each its tag, use:  {offer}")


def _require_known(renames: Mapping[str, str], known: set[str]) -> None:
    unknown = [name for name in renames if name not in known]
    if unknown:
        raise UsageError(
            f"--label-map renames {quote_names(unknown)}, which neither the model nor the data "
            f"has. They have {quote_names(sorted(known), _MOST_OFFERED)}."
        )


def _is_id(tag: str) -> bool:
    return tag_id(tag) is not None


def _are_ids(labels: Collection[str], model: Sequence[str]) -> bool:
    return set(labels) <= {str(index) for index in range(len(model))}


def _pairs_by_spelling(data_only: list[str], model_only: list[str]) -> dict[str, str]:
    """Pairs "person" with "PER", and "pos" with "POSITIVE", as a guess to suggest to the user."""
    pairs = {}
    for label in data_only:
        alike = [name for name in model_only if name[:3].casefold() == label[:3].casefold()]
        if len(alike) == 1:
            pairs[label] = alike[0]
    return pairs


def _mismatch(
    model_only: list[str],
    data_only: list[str],
    places: Mapping[str, str],
    advice: str,
    offer: Mapping[str, str],
) -> UsageError:
    lines = ["The model's labels and the data's differ."]
    if model_only:
        lines.append(f"  Only the model has {quote_names(model_only)}.")
    if data_only:
        lines.append(f"  Only the data has {quote_names(data_only)} (see {places[data_only[0]]}).")
    if len(data_only) > _MOST_OFFERED:
        lines.append("With so many, check --tag-column or --label-column, and the model's task.")
        lines.append("If the data has no labels, give --no-labels.")
    else:
        lines.append(f"{advice}, use:  {_as_option(offer)}")
    return UsageError("\n".join(lines))


def _as_option(renames: Mapping[str, str]) -> str:
    pairs = ",".join(f"{old}={new}" for old, new in renames.items())
    # A word of its own that starts with a dash would be taken for another option.
    separator = "=" if pairs.startswith("-") else " "
    return f"--label-map{separator}{shlex.quote(pairs)}"
