"""Brings a model's labels and a file's to the same names, or says how they differ."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from halfproof.data.columns import listed
from halfproof.errors import UsageError

_POSITIONED = re.compile(r"([BIESLUM]-)(.+)")
_MOST_OFFERED = 40


@dataclass(frozen=True)
class Labels:
    """`names` starts with the model's outputs, renamed. Labels that only the data has follow."""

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
    """`data` has each of the file's tags, with the place where it first appears."""
    _require_known(renames, {name for tag in (*model, *data) for name in (tag, _type(tag))})
    outputs = [_renamed_tag(tag, renames) for tag in model]
    gold = {tag: _renamed_tag(tag, renames) for tag in data}
    predicted = dict.fromkeys(_type(tag) for tag in outputs if tag != "O")
    places = {_type(gold[tag]): data[tag] for tag in reversed(gold) if gold[tag] != "O"}
    if not places:
        raise UsageError("Every tag in the data is O, so there is nothing to get right.")

    kept = {old for old, new in renames.items() if old == new}
    model_only = [name for name in predicted if name not in places and name not in kept]
    data_only = [name for name in sorted(places) if name not in predicted and name not in kept]
    if model_only or data_only:
        if _are_ids(data, model):
            offer, advice = {tag: model[int(tag)] for tag in data}, "If those are the model's ids"
        elif all(re.fullmatch(r"LABEL_\d+", tag) for tag in model):
            offer, advice = dict.fromkeys(model, "?"), "To name the tag of each output"
        else:
            offer, advice = _pairs_by_spelling(data_only, model_only), "To score what they share"
            unpaired = [name for name in model_only if name not in offer.values()]
            if offer or places.keys() & predicted:
                offer |= {name: "O" for name in data_only + unpaired if name not in offer}
            else:
                offer, advice = dict.fromkeys(data_only, "?"), "To say which is which"
            advice = f"NAME=O drops a type; NAME=NAME keeps it and counts it wrong.\n{advice}"
        raise _mismatch(model_only, data_only, places, advice, {**renames, **offer})
    return _labels(outputs, gold)


def match_classes(
    model: Sequence[str], data: Mapping[str, str], renames: Mapping[str, str]
) -> Labels:
    """Case does not matter, and whole numbers are the model's ids unless it has such names."""
    _require_known(renames, {*model, *data})
    outputs = [renames.get(name, name) for name in model]
    gold = {label: renames.get(label, label) for label in data}
    if len(set(outputs)) < 2:
        raise UsageError("--label-map leaves the model one class, so it could never be wrong.")
    known = {name.casefold(): name for name in outputs}
    if _are_ids(gold.values(), outputs) and not any(name.isdecimal() for name in outputs):
        known = {str(at): name for at, name in enumerate(outputs)}
    gold = {
        label: name if name in outputs else known.get(name.casefold(), name)
        for label, name in gold.items()
    }

    places = {name: data[label] for label, name in reversed(gold.items())}
    data_only = [n for n in sorted(places) if n not in outputs and renames.get(n) != n]
    if data_only:
        model_only = [name for name in dict.fromkeys(outputs) if name not in places]
        offer = dict.fromkeys(data_only, "?") | _pairs_by_spelling(data_only, model_only)
        advice = f"The model has {listed(outputs)}. To say which is which"
        raise _mismatch(model_only, data_only, places, advice, {**renames, **offer})
    return _labels(outputs, gold)


def _labels(outputs: list[str], gold: Mapping[str, str]) -> Labels:
    names = outputs + sorted(set(gold.values()) - set(outputs))
    return Labels(names, {label: names.index(name) for label, name in gold.items()})


def _type(tag: str) -> str:
    return found[2] if (found := _POSITIONED.fullmatch(tag)) else tag


def _renamed_tag(tag: str, renames: Mapping[str, str]) -> str:
    if tag in renames or not (found := _POSITIONED.fullmatch(tag)):
        return renames.get(tag, tag)
    new = renames.get(found[2], found[2])
    return "O" if new == "O" else found[1] + _type(new)


def _require_known(renames: Mapping[str, str], known: set[str]) -> None:
    if unknown := [name for name in renames if name not in known]:
        raise UsageError(
            f"--label-map renames {listed(unknown)}, which neither the model nor the data has. "
            f"They have {listed(sorted(known), _MOST_OFFERED)}."
        )


def _are_ids(labels: Collection[str], model: Sequence[str]) -> bool:
    return set(labels) <= {str(at) for at in range(len(model))}


def _pairs_by_spelling(data_only: list[str], model_only: list[str]) -> dict[str, str]:
    """Pairs "person" with "PER" and "pos" with "POSITIVE". It is only ever offered."""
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
        lines.append(f"  Only the model has {listed(model_only)}.")
    if data_only:
        lines.append(f"  Only the data has {listed(data_only)} (see {places[data_only[0]]}).")
    if len(data_only) > _MOST_OFFERED:
        lines.append("With so many, check --tag-column or --label-column, and the model's task.")
    else:
        pairs = ",".join(f"{old}={new}" for old, new in offer.items())
        lines.append(f"{advice}, use:  --label-map {shlex.quote(pairs)}")
    return UsageError("\n".join(lines))
