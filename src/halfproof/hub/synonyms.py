"""Labels that list several names, as ImageNet's "tabby, tabby cat" does."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from halfproof.data.columns import normalize_name, quote_names
from halfproof.errors import UsageError
from halfproof.hub.labels import Labels, match_classes

_WORDNET_ID = re.compile(r"n[0-9]{8}")


class Synonyms:
    """Matches labels by any of their names.

    A class is shown by its first name, or by all of them where another has the same first name.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        synonyms = {label: [name.strip() for name in label.split(",")] for label in labels}
        firsts = Counter(names[0] for names in synonyms.values())
        # No name may have a comma, since that separates the pairs of --label-map.
        short = {
            label: names[0] if firsts[names[0]] == 1 else " / ".join(names)
            for label, names in synonyms.items()
        }
        self.names = [short[label] for label in labels]
        self._exact = short | {name: name for name in self.names}
        self._loose: defaultdict[str, set[str]] = defaultdict(set)
        for label, names in synonyms.items():
            for name in (label, *names):
                self._loose[_spelling(name)].add(short[label])

    def match(self, data: Mapping[str, str], renames: Mapping[str, str]) -> Labels:
        """`match_classes`, where the data and `renames` may use any of a class's names."""
        # A name that fits two classes, or none, is left as the data has it.
        own = {label for label in data if not self.knows(label)}
        renames = {
            old if old in own else self._name(old): self._name(new) for old, new in renames.items()
        }
        by_id = self._by_wordnet_id(data)
        names = {
            label: label if label in renames else by_id.get(label) or self._name(label)
            for label in data
        }
        found = match_classes(self.names, {names[label]: data[label] for label in data}, renames)
        return Labels(found.names, {label: found.ids[name] for label, name in names.items()})

    def knows(self, name: str) -> bool:
        """Whether it is a name of just one class."""
        return len(self._classes(name)) == 1

    def _classes(self, name: str) -> list[str]:
        if name in self._exact:
            return [self._exact[name]]
        return sorted(self._loose.get(_spelling(name), ()))

    def _name(self, name: str) -> str:
        found, *others = self._classes(name) or [name]
        if others:
            raise UsageError(
                f"{name!r} could be the model's {quote_names([found, *others])}. Say which with "
                "--label-map."
            )
        return found

    def _by_wordnet_id(self, data: Mapping[str, str]) -> dict[str, str]:
        """Names ImageNet's own folders, such as n01440764. They sort in its classes' order."""
        is_imagenet = len(self.names) == len(data) == 1000 and self.names[0] == "tench"
        if is_imagenet and all(map(_WORDNET_ID.fullmatch, data)):
            return dict(zip(sorted(data), self.names, strict=True))
        return {}


def _spelling(name: str) -> str:
    """A name as it is compared, without case or punctuation, except that "-1" is not "1"."""
    # macOS stores an accent in a folder's name apart from its letter.
    name = unicodedata.normalize("NFC", name)
    return normalize_name(name) if any(map(str.isalpha, name)) else name
