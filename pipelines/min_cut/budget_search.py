"""Meets a memory budget with the first of the budget plans whose peak fits.

A plan's peak is found by running the remaining passes on it, so it is the peak of the program that will run. As the
sequence of plans does not depend on the budget, a smaller budget can only choose a plan with a lower peak.

With `offload`, each plan is first tried with the copies that other work hides, as those cost no time. After the last
plan come MLPs in chunks of rows, and then copies that make the device wait.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from fusecut.dialects import facts
from fusecut.dialects.ir.graph import Module, Value
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.min_cut import offloading, regions
from fusecut.pipelines.min_cut.budget_plans import BudgetPlans, Candidate
from fusecut.pipelines.min_cut.costs import Costs
from fusecut.pipelines.min_cut.joint import Plan
from fusecut.pipelines.tiling import activations

# The bytes that a plan saves bound its peak to within the allocator's rounding.
_SLACK = 0.998
_PLANS_TRIED_AGAIN = 4
# As many as one `cat` can join inside a kernel.
_ROW_CHUNKS = facts.MAX_CAT_PIECES
# Runs the remaining passes on a module that has been cut, and predicts its peak.
FinishedPeak = Callable[[Module], int]


def plan_within(
    budget: int, costs: Costs, default: Plan, whole: Module, finished_peak: FinishedPeak, offload: bool
) -> Plan:
    search = _Search(costs, whole, finished_peak)
    # What the last plan that was tried holds beyond its saved values: without copies, and with them.
    unsaved = {False: 0, True: 0}
    for number, candidate in enumerate(BudgetPlans(costs, default)):
        search.candidates.append(candidate)
        for choice in [_Choice(number), *([search.offloading(number, offloading.hidden)] if offload else [])]:
            # The passes are slow, so two optimistic bounds come first. One is that recomputing more frees only what it
            # no longer saves.
            saved, copies = search.kept(choice), bool(choice.offloaded)
            if candidate.estimate - search.moved(choice) <= budget and (unsaved[copies] + saved) * _SLACK <= budget:
                if search.peak(choice) <= budget:
                    return search.with_fewer_copies(choice, budget)
                unsaved[copies] = search.peak(choice) - saved
    for choice in (last := search.last_resorts(offload)):
        if search.kept(choice) * _SLACK <= budget and search.peak(choice) <= budget:
            return search.with_fewer_copies(choice, budget)
    raise BudgetError(budget, min(map(search.peak, last)))


class _Choice(NamedTuple):
    candidate: int
    offloaded: tuple[Value, ...] = ()
    row_chunks: int = 0


class _Search:
    def __init__(self, costs: Costs, whole: Module, finished_peak: FinishedPeak) -> None:
        self.costs, self.whole, self.finished_peak = costs, whole, finished_peak
        self.candidates: list[Candidate] = []
        self.peak, self.cut, self.plan = cache(self._peak), cache(self._cut), cache(self._plan)

    def _cut(self, number: int, row_chunks: int) -> Plan:
        """What is made in chunks cannot be saved."""
        plan = self.candidates[number].plan
        if not row_chunks:
            return plan
        wide = activations.wide_ops(self.costs.joint.early, self.costs.tuning).difference(self.costs.forbidden)
        return replace(self.costs.plan(wide.union(plan.recomputed)), row_chunks=row_chunks)

    def offloading(self, number: int, choose: Callable[[Costs, Plan], list[Value]], row_chunks: int = 0) -> _Choice:
        return _Choice(number, tuple(choose(self.costs, self.cut(number, row_chunks))), row_chunks)

    def _plan(self, choice: _Choice) -> Plan:
        return offloading.with_offloaded(self.costs, self.cut(choice.candidate, choice.row_chunks), choice.offloaded)

    def moved(self, choice: _Choice) -> int:
        return sum(self.costs.held[value] for value in self.plan(choice).offloaded)

    def kept(self, choice: _Choice) -> int:
        return sum(self.costs.held[value] for value in self.plan(choice).saved) - self.moved(choice)

    def _peak(self, choice: _Choice) -> int:
        module = regions.finish(self.costs.split(self.plan(choice)).functions, self.whole)
        least = 0 if choice.row_chunks else self.candidates[choice.candidate].estimate - self.moved(choice)
        return max(least, self.finished_peak(module))

    def with_fewer_copies(self, choice: _Choice, budget: int) -> Plan:
        """Leaves on the device the last of the offloaded values, as far as they fit."""
        sizes = accumulate(self.costs.held[value] for value in reversed(choice.offloaded))
        staying = bisect(list(sizes), budget - self.peak(choice))
        fewer = choice._replace(offloaded=choice.offloaded[: len(choice.offloaded) - staying])
        return self.plan(fewer if self.peak(fewer) <= budget else choice)

    def last_resorts(self, offload: bool) -> list[_Choice]:
        # The last plans may overshoot: the longest segments hold more while they are recomputed.
        best = len(self.candidates) - 1
        while best and self.candidates[best - 1].estimate < (peak := self.peak(_Choice(best))):
            if self.peak(_Choice(best - 1)) > peak:
                break
            best -= 1
        # Chunks and copies change which plan holds least, so a few of the earlier ones are tried too.
        numbers = sorted({0, *range(best, 0, -max(1, best // _PLANS_TRIED_AGAIN))})
        chunks = _ROW_CHUNKS if activations.widening(self.costs.joint.forward, self.costs.tuning) else 0
        choices = [_Choice(best)]
        for number in numbers if chunks else ():
            choices += [_Choice(number, (), chunks), *[self.offloading(number, offloading.hidden, chunks)] * offload]
        if offload:
            choices += [self.offloading(number, offloading.everything, chunks) for number in numbers]
        return choices
