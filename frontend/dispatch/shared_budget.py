"""Holds the calls that await their backward together to one budget, as those of layers compiled one by one do.

Each call has its graph's usual plan, and one that saves next to nothing. It takes the usual one if the calls that
followed it in the last step would then still fit.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakSet

from torch.utils._pytree import tree_leaves


class Way(NamedTuple):
    run: Callable[..., Any]
    # In bytes: what it holds until its backward, and its peak.
    kept: int
    peak: int


class _Waiting:
    """A hook of the call's node, so it lives as long as that does."""

    def __init__(self, ledger: Ledger, kept: int) -> None:
        self.ledger, self.kept = ledger, kept

    def __call__(self, *gradients: Any) -> None:
        self.ledger.waiting.discard(self)
        self.ledger.depth = self.ledger.reached


class Ledger:
    def __init__(self, budget: int, unplanned_share: float) -> None:
        self.budget, self.unplanned_share = budget, unplanned_share
        self.waiting: WeakSet[_Waiting] = WeakSet()
        # For each place in the stack of calls: what its last one kept and its peak, by each way that it has had.
        self.calls: list[list[tuple[int, int]]] = []
        # How many calls the last backward found, and how many there have been since.
        self.depth, self.reached = 1, 0
        # For each of those places: the least that the calls after it needed.
        self.needs: list[int] = []

    def call(self, usual: Way, lean: Callable[[bool], Way | None], args: tuple) -> Any:
        """`lean` compiles the other way only if it is told to."""
        place, held = len(self.waiting), sum(each.kept for each in self.waiting)
        later = self._later(place, usual)

        def needed(way: Way) -> int:
            return held + max(way.peak, way.kept + later)

        fits = needed(usual) <= self.budget
        ways = [usual, *filter(None, [lean(not fits)])]
        way = usual if fits else min(ways, key=needed)
        self.calls[place : place + 1], self.reached = [[(each.kept, each.peak) for each in ways]], place + 1
        results = way.run(*args)
        nodes = dict.fromkeys(filter(None, (getattr(each, "grad_fn", None) for each in tree_leaves(results))))
        given = {getattr(each, "grad_fn", None) for each in args}
        self.waiting.add(waiting := _Waiting(self, way.kept))
        for node in nodes.keys() - given:
            node.register_prehook(waiting)
        return results

    def _later(self, place: int, usual: Way) -> int:
        """The least that the calls after this one need. They are taken to have grown as it has."""
        if place >= self.depth:
            return int(self.budget * (1 - self.unplanned_share))
        if place < self.reached or len(self.needs) != self.depth:
            self.needs = [*accumulate(reversed(self.calls[1 : self.depth]), _least, initial=0)][::-1]
        return self.needs[place] and self.needs[place] * usual.kept // max(self.calls[place][0][0], 1)


def _least(later: int, ways: list[tuple[int, int]]) -> int:
    return min(max(peak, kept + later) for kept, peak in ways)


ledger_for = cache(lambda budget, device, unplanned_share: Ledger(budget, unplanned_share))
