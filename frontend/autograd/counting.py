"""Counts the live rows of each call, and decides whether skipping the others pays."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch

from fusecut.codegen.host.program import Program
from fusecut.dialects.ir import attributes as attr, expr, signature
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.autograd import skipping
from fusecut.runtime import torch_api
from fusecut.runtime.graphs.sized import Grid

Sizes = Mapping[str, int]


class Capacities:
    """Sizes for the sets of rows that repeat, so that a CUDA graph serves. They grow at once, and shrink late."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning, self.units, self.wanted = tuning, list[int](), list[list[int]]()

    def __call__(self, units: Sequence[int], totals: Sequence[int]) -> list[int]:
        steps = [-(-total // self.tuning.live_row_capacities) for total in totals]
        self.wanted.append([min(-(-count // step) * step, total) for count, step, total in zip(units, steps, totals)])
        if len(self.wanted) == self.tuning.calls_to_shrink:
            self.units, self.wanted = [max(each) for each in zip(*self.wanted)], []
        else:
            self.units = list(map(max, self.wanted[-1], self.units or self.wanted[-1]))
        return self.units


class Counting:
    """Gives the further arguments of `skip`, or None. A call with too few dead rows makes the next looks rarer.

    `dense` is the function that takes the same arguments. With `replays`, `skip` can be a CUDA graph.
    """

    def __init__(self, module: Module, dense: Program, counter: Callable[[], Program], replays: bool) -> None:
        self.dense, self.counter, self.replays = dense, cache(counter), replays
        self.target, self.tuning, self.calls_to_wait, self.misses = module.target, module.tuning, 0, 0
        halves = list((module.functions | {dense.name: dense.graph}).values())
        self.step = skipping.work(halves)
        self.own = skipping.work([dense.graph]) if dense.name == "backward" else self.step
        # None once it is known that nothing can be skipped.
        self.largest = skipping.largest_matmul([dense.graph])
        queued = sum(not node.is_view for each in halves for node in each.nodes)
        self.host_seconds = queued * self.tuning.host_seconds_per_op if dense.uses_a_gpu else 0.0
        self.symbols = signature.size_positions(dense.graph)
        # By the sizes that have been seen.
        self.capacities = defaultdict[tuple[int, ...], Capacities](partial(Capacities, self.tuning))
        self.grid, self.rounded = Grid(self.tuning), dict[tuple[int, ...], bool]()
        # The latest shares of live rows, and for how many more calls it skips for a CUDA graph's sake alone.
        self.shares = deque[list[float]](maxlen=self.tuning.calls_to_shrink)
        self.patience = 0

    def __call__(
        self,
        args: list[Any],
        fits: Callable[[Graph | None, list[Any]], bool],
        meanwhile: Callable[[list[Any]], None] | None = None,
        is_exact: bool = False,
    ) -> list[Any] | None:
        """`fits` says whether there is room for the counter, or with None for `skip`, given its arguments.

        `meanwhile` may keep the GPU busy during the wait. It gets the further arguments that are expected.
        With `is_exact`, no CUDA graph serves this call, so its sizes are not filled up to those that repeat.
        """
        if not self.largest or (self.dense.uses_a_gpu and torch_api.is_capturing()):
            return None
        if self.calls_to_wait:
            self.calls_to_wait -= 1
            return None
        sizes = self.sizes_in(args)
        if not self._may_pay(sizes, replays := self.replays and self._recur(tuple(sizes.values()))):
            self.patience -= self.will_skip(sizes)
            return None
        if not (counter := self.counter()).graph.outputs:
            self.largest = None
            return None
        if not fits(counter.graph, args):
            return self._miss()
        *given, sums = counter.run(list(args))
        if meanwhile:
            sums, copied = (
                sums.to("cpu", non_blocking=True),
                sums.is_cuda and torch.cuda.current_stream(sums.device).record_event(),
            )
            meanwhile([*given, *self.expected(sizes)])
            if copied:
                copied.synchronize()
        units = self._units(sums.tolist(), sizes, replays, is_exact)
        if units is None or not fits(None, [*args, *given, *units]):
            return self._miss()
        self.misses = 0
        return [*given, *units]

    def sizes_in(self, args: Sequence[Any]) -> Sizes:
        return {name: args[position] for name, position in self.symbols.items()}

    def _units(self, counts: Sequence[int], sizes: Sizes, replays: bool, is_exact: bool) -> list[int] | None:
        multiple, key, step = self.tuning.live_row_multiple, tuple(sizes.values()), self._seconds(self.step, sizes)
        rows, units = [expr.evaluate(each, sizes) for each in self._rows], [-(-count // multiple) for count in counts]
        seconds = [self._seconds(each, sizes) for each in self._skippable]

        def gain(units: Sequence[int]) -> float:
            return sum(time * (1 - live * multiple / max(count, 1)) for time, count, live in zip(seconds, rows, units))

        waits = replays and self.host_seconds > self.tuning.min_host_share * (step - gain(units))
        if waits or key in self.capacities:
            self.shares.append([count / max(total, 1) for count, total in zip(counts, rows)])
            filled = self.capacities[key](units, [-(-count // multiple) for count in rows])
            units = units if is_exact else filled
        if self._pays(gain(units), step, replays):
            self.patience = self.tuning.calls_to_displace if waits else self.patience
            return None if 0 in counts else units
        self.patience = max(self.patience - 1, 0)
        return units if self.patience and waits and 0 not in counts else None

    def will_skip(self, sizes: Sizes) -> bool:
        """Whether the call with these sizes is likely to, and to need a CUDA graph for it."""
        return bool(self.patience) and self._may_pay(sizes, True)

    def expected(self, sizes: Sizes) -> list[int]:
        """The units of a call that is yet to be counted. For new sizes they leave room above the latest shares."""
        capacities = self.capacities[tuple(sizes[name] for name in self.symbols)]
        if not capacities.units:
            totals = [-(-expr.evaluate(each, sizes) // self.tuning.live_row_multiple) for each in self._rows]
            shares = (max(each) + 0.5 / self.tuning.live_row_capacities for each in zip(*self.shares))
            capacities([math.ceil(share * total) for share, total in zip(shares, totals)], totals)
        return capacities.units

    def _seconds(self, operations: Size, sizes: Sizes) -> float:
        assert self.largest
        return skipping.seconds(operations, sizes, self.largest, self.target)

    def _may_pay(self, sizes: Sizes, replays: bool) -> bool:
        most = self._seconds(self.own, sizes) * self.tuning.max_dead_share
        return self._pays(most, self._seconds(self.step, sizes), replays)

    def _recur(self, sizes: tuple[int, ...]) -> bool:
        """Whether these sizes are likely to get a CUDA graph."""
        if sizes in self.rounded:
            return self.rounded[sizes] or len(self.rounded) <= self.tuning.max_replayed_sizes
        return self.rounded.setdefault(sizes, self.grid.has(list(sizes)))

    @cached_property
    def _skippable(self) -> Sequence[Size]:
        return expr.parse_list(self.counter().graph.attrs[attr.SKIPPABLE])

    @cached_property
    def _rows(self) -> list[Size]:
        return [flags.layout.numel for flags in self.counter().graph.outputs[-1 - len(self._skippable) : -1]]

    def _miss(self) -> Any:
        self.calls_to_wait = min(2**self.misses - 1, self.tuning.max_calls_uncounted)
        self.misses += self.calls_to_wait < self.tuning.max_calls_uncounted
        self.patience = 0

    def _pays(self, gain: float, step: float, replays: bool) -> bool:
        """Without a CUDA graph the host must be able to keep up, beside whatever else it does in a step."""
        if not replays and self.host_seconds:
            gain = min(gain, step - self.host_seconds - self.tuning.max_other_seconds)
        return gain >= max(self.tuning.min_skipped_seconds, self.tuning.min_skipped_share * step)
