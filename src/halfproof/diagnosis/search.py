"""The search for a minimal set of modules, from the root down. It knows nothing of tensors."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from halfproof.diagnosis.tree import ROOT, ModuleTree

# Below this many children, a parent is a clearer answer than a chain of its parts.
_LONG_PARENT = 5


class OutOfBudget(Exception):
    pass


class Fp32Outputs(IntEnum):
    """Which kept modules pass FP32 on. Each is tried only when the one before is not enough."""

    NONE = 0
    TAILS = 1  # those that end the model
    CHAINS = 2  # those too that feed another kept module


@dataclass(frozen=True)
class Choice:
    keep_fp32: frozenset[str]
    fp32_output: frozenset[str] = frozenset()

    def without(self, name: str) -> "Choice":
        return Choice(self.keep_fp32 - {name}, self.fp32_output - {name})


class Search:
    """`fixes` runs one experiment, or raises OutOfBudget."""

    def __init__(self, tree: ModuleTree, fixes: Callable[[Choice], bool]) -> None:
        self._tree, self._experiment = tree, fixes
        self._tried: dict[Choice, bool] = {}
        self._outputs = Fp32Outputs.NONE
        self.best = Choice(frozenset([ROOT]), frozenset([ROOT]))  # always known to fix
        self.finished = False

    def run(self) -> None:
        with suppress(OutOfBudget):
            unsplit = [ROOT]
            while unsplit:
                unsplit += self._split(unsplit.pop())
            self._prune()
            self.finished = True

    def _split(self, parent: str) -> Sequence[str]:
        """Replaces the parent by the fewest children that do as well. Empty if none do."""
        children, others = self._tree.children[parent], self.best.keep_fp32 - {parent}
        if not children:
            return ()
        for outputs in self._policies_for(parent):

            def fixes(names: Sequence[str], outputs: Fp32Outputs = outputs) -> bool:
                return self._fixes(self._choice(others.union(names), outputs))

            if needed := fewest(children, fixes):
                self.best, self._outputs = self._choice(others.union(needed), outputs), outputs
                return needed
        return ()

    def _policies_for(self, parent: str) -> list[Fp32Outputs]:
        share = 1 if parent == ROOT else self._tree.share_of_weights(parent)
        is_long = share == 1 or len(self._tree.children[parent]) >= _LONG_PARENT
        last = (
            Fp32Outputs.NONE
            if share <= 0.5
            else Fp32Outputs.CHAINS
            if is_long
            else Fp32Outputs.TAILS
        )
        return [each for each in Fp32Outputs if self._outputs <= each <= max(last, self._outputs)]

    def _choice(self, names: frozenset[str], outputs: Fp32Outputs) -> Choice:
        def passes_fp32_on(name: str) -> bool:
            if outputs >= Fp32Outputs.TAILS and self._tree.is_tail(name):
                return True
            return outputs == Fp32Outputs.CHAINS and bool(self._tree.feeds(name, names))

        return Choice(names, frozenset(filter(passes_fp32_on, names)))

    def _prune(self) -> None:
        """Splitting one module can make another needless."""
        for name in sorted(self.best.keep_fp32):
            without = self.best.without(name)
            if without.keep_fp32 and self._fixes(without):
                self.best = without
        for name in sorted(self.best.fp32_output - {ROOT}):
            cast_back = Choice(self.best.keep_fp32, self.best.fp32_output - {name})
            if self._fixes(cast_back):
                self.best = cast_back

    def _fixes(self, choice: Choice) -> bool:
        if choice not in self._tried:
            self._tried[choice] = self._experiment(choice)
        return self._tried[choice]


def fewest(suspects: Sequence[str], fixes: Callable[[Sequence[str]], bool]) -> list[str]:
    """A minimal subset that fixes, or nothing if all of them together do not.

    The shortest prefix that fixes must need its last member. Finding it takes one experiment when
    the first suspect is right, and about log2(len(suspects)) otherwise.
    """
    if fixes(suspects[:1]):
        return list(suspects[:1])
    if not fixes(suspects):
        return []
    needed: list[str] = []
    while suspects:
        lengths = range(1, len(suspects))
        last = bisect_left(lengths, True, key=lambda n: fixes([*needed, *suspects[:n]]))
        needed.append(suspects[last])
        suspects = [] if fixes(needed) else suspects[:last]
    return needed
