"""A sequence of plans that hold ever less memory and take ever more time. It does not depend on the budget.

Forward is divided into segments at its narrowest points, such as the residual stream between blocks. The minimum cut is
then solved with a rising price on memory, until backward recomputes each segment whole, and after that with ever longer
segments. Each new cut is applied to the first segments first: they are recomputed last, when the most memory is free.
"""

from __future__ import annotations

from bisect import bisect, insort
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Node, Value
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.min_cut.costs import Costs
from fusecut.pipelines.min_cut.joint import Plan, sources


class Candidate(NamedTuple):
    plan: Plan
    saved: int  # bytes
    estimate: int  # of the peak, if everything that can fuse does


class BudgetPlans:
    def __init__(self, costs: Costs, default: Plan) -> None:
        self.costs, self.joint, self.tuning, self.default = costs, costs.joint, costs.target.tuning, default
        # An op that forward took over from backward belongs where its operands are made.
        self.place: dict[Node, int] = {}
        for node in self.joint.early:
            made = [self.place[value.node] for value in self.joint.reads[node] if value.node]
            self.place[node] = max(made, default=0) if node.is_backward else self.joint.position[node]
        # Each activation, with the places where forward makes it and last reads it.
        self.spans: dict[Value, tuple[int, int]] = {}
        for node, place in self.place.items():
            for value in self.joint.reads[node]:
                if value.node and value not in costs.static:
                    self.spans[value] = self.place[value.node], max(place, self.spans.get(value, (0, 0))[1])

        size, repeated = len(self.joint.position) + 1, set(default.recomputed)
        steps, held = [0] * size, [0] * size
        for value, (start, end) in self.spans.items():
            width = costs.held[value] * (2 if value.node in repeated else 1)
            steps[start + 1] += width
            steps[end + 1] -= width
        for value in default.saved:
            if value.node:
                held[self.place[value.node] + 1] += costs.held[value]
        # For each place: the bytes that are live just before it, and those that the default plan has saved by then.
        self.width, self.distance = list(accumulate(steps)), list(accumulate(held))

        # The values that reach memory however well ops fuse.
        calls = [node for node in self.joint.reads if node not in costs.fusable]
        stored = {value for node in calls for value in (*self.joint.reads[node], *node.results)}
        stored.update(value for node in costs.avoided for value in node.results if value in costs.written)
        gradients = set(sources(value for value in self.joint.gradients if isinstance(value, Value)))
        self.sizes = {value: peak_memory.allocated(value) for value in stored - gradients - self.joint.given}
        self.sizes = {value: size for value, size in self.sizes.items() if size and storage_root(value) is value}
        self.results = sum(map(peak_memory.allocated, self.joint.given))
        self.forward = [node for node in self.joint.forward if not node.is_view]

    def __iter__(self) -> Iterator[Candidate]:
        current = Candidate(self.default, self._held(self.default), self.estimate(self.default))
        yield current
        for target, boundaries, worth in self._cuts():
            base = current.plan
            for end in self._steps(base, target, boundaries, current.estimate):
                chosen = {node for node in target.recomputed if self.place[node] < end}
                chosen.update(node for node in base.recomputed if self.place[node] >= end)
                plan = self.costs.plan(chosen)
                candidate = Candidate(plan, self._held(plan), self.estimate(plan))
                needed = max(self.tuning.min_plan_gain * current.estimate, worth * (current.saved - candidate.saved))
                if current.estimate - candidate.estimate > needed:
                    yield (current := candidate)

    def _steps(self, base: Plan, target: Plan, boundaries: list[int], peak: int) -> list[int]:
        """How far into forward the target reaches at each step. The last segment often gains nothing."""
        count = max(1, round((self._held(base) - self._held(target)) / max(1, peak * self.tuning.plan_step)))
        stride = max(1, len(boundaries) // count)
        return [*boundaries[::-stride][::-1], len(self.width)]

    def _cuts(self) -> Iterator[tuple[Plan, list[int], float]]:
        """Each cut, its segments, and the share of the bytes that it frees which must come off the peak."""
        finest = self._boundaries(0)
        banned = self._crossing(finest)
        whole = self.costs.smallest(banned)
        for plan in self._between(self.default, whole, banned):
            yield plan, finest, self.tuning.worthwhile_share
        yield whole, finest, 0

        previous, best, count = finest, self.estimate(whole), len(finest) + 1
        while (count := count * 2 // 3) >= 1:
            if (boundaries := self._boundaries(self.distance[-1] // count)) != previous:
                plan, previous = self.costs.smallest(self._crossing(boundaries)), boundaries
                yield plan, boundaries, 0
                if (estimate := self.estimate(plan)) > best:
                    return
                best = estimate

    def _between(self, fast: Plan, small: Plan, banned: set[Node]) -> Iterator[Plan]:
        """The cuts between two others, found at the price of memory where those two cost the same."""
        gap = self._held(fast) - self._held(small)
        if gap > self.tuning.cut_gap * self._held(self.default):
            price = (self.costs.total(small) - self.costs.total(fast)) / gap
            middle = self.costs.cheapest(banned, max(price, 0))
            if self._held(small) < self._held(middle) < self._held(fast):
                yield from self._between(fast, middle, banned)
                yield middle
                yield from self._between(middle, small, banned)

    def _held(self, plan: Plan) -> int:
        return sum(self.costs.held[value] for value in plan.saved)

    def _boundaries(self, length: int) -> list[int]:
        """The narrowest places that are at least `length` saved bytes apart."""
        taken, found = [0], []
        for place in sorted({self.place[node] for node in self.forward}, key=lambda p: (self.width[p], p)):
            distance, room = self.distance[place], max(length, self.tuning.segment_to_boundary * self.width[place], 1)
            index = bisect(taken, distance)
            apart = all(abs(distance - other) >= room for other in taken[index - 1 : index + 1])
            if apart and distance < self.distance[-1]:
                insort(taken, distance)
                found.append(place)
        return sorted(found)

    def _crossing(self, boundaries: list[int]) -> set[Node]:
        """The ops whose results a later segment reads."""
        return {
            value.node
            for value, (start, end) in self.spans.items()
            if value.node and bisect(boundaries, start) != bisect(boundaries, end)
        }

    def estimate(self, plan: Plan) -> int:
        saved = {value: self.costs.held[value] for value in plan.saved}
        sizes = self.sizes | saved
        forward = self._peak(self.forward, sizes, 0, saved)
        backward = self._peak(self.joint.backward_nodes(plan), sizes, sum(saved.values()), ())
        return max(forward, backward + self.results)

    def _peak(self, nodes: list[Node], sizes: dict[Value, int], held: int, kept: Iterable[Value]) -> int:
        reads, seen, changes = self.joint.reads, set(kept), []
        for node in reversed(nodes):
            made = freed = 0
            for value in node.results:
                if value in sizes:
                    made += sizes[value]
                    freed += 0 if value in seen else sizes[value]
            for value in reads[node]:
                if value in sizes and value not in seen:
                    seen.add(value)
                    freed += sizes[value]
            if made or freed:
                changes.append((made, freed))
        peak = held
        for made, freed in reversed(changes):
            peak = max(peak, held + made)
            held += made - freed
        return peak
