"""A forward function, and its backward, as CUDA graphs that share one memory pool.

Forward's results are copied out of the pool, so no replay overwrites them. Saved tensors stay in the pool, and
nothing that would overwrite them is replayed until autograd has let go of them. Where a saved tensor is an argument or
a result, autograd gets the caller's own tensor in its place, and backward reads that as it is by then.
Gradients are handed over in place if the caller drops them before each forward, and added to a `.grad` where nothing
could tell. Others are copied.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecut.dialects.tuning import Tuning
from fusecut.runtime import library_flags, torch_api, trace
from fusecut.runtime.accumulation import Accumulation
from fusecut.runtime.graphs import allocator, stream_capture
from fusecut.runtime.graphs.gradient_blocks import GradientBlocks
from fusecut.runtime.graphs.placements import Way
from fusecut.runtime.graphs.pool import Lease, Pool
from fusecut.runtime.graphs.redirects import Uses
from fusecut.runtime.graphs.replayable import Made, Replayable, Run, Shape, Uncapturable, alias, view


class Functions(NamedTuple):
    forward: Run
    backward: Run | None
    # The caller keeps this many of forward's first results, or all.
    outputs: int | None
    # Backward's arguments before its tangents, as positions among forward's other results.
    saved: Sequence[int]
    # The arguments that either function writes, and those whose sizes or values may differ between calls.
    written: Collection[int]
    varying: Sequence[int]
    device: int
    # For each gradient that autograd gets: its position among backward's results, or None if other code makes it.
    gradients: Sequence[int | None] = ()
    # Given forward's arguments, the bytes that the graphs are predicted to need, if that is known.
    footprint: Callable[[Sequence[Any]], int | None] = lambda args: None
    budget: int | None = None
    tuning: Tuning = Tuning()
    # Given forward's arguments: those of backward that are not saved, and the bytes that forward makes for it.
    tangents: Callable[[Sequence[Any]], list[Shape | int | None] | None] = lambda args: None
    saved_bytes: Callable[[Sequence[Any]], int] = lambda args: 0
    # Given the same: an estimate of how long both keep the GPU busy, or 0.
    busy_seconds: Callable[[Sequence[Any]], float] = lambda args: 0


class Capture:
    def __init__(
        self,
        functions: Functions,
        args: Sequence[Any],
        copied: Collection[int],
        tangents: Sequence[Shape | int | None],
        pool: Pool,
        holds: bool,
        gives: bool,
    ) -> None:
        """Records the graphs, and runs nothing. If it `holds` its saved tensors, the next captures spare them.

        If it `gives` its gradients, they stay where the graph writes them, and nothing else may use the pool.
        """
        self.pool, self.stream = pool, torch_api.current_stream(functions.device)
        self.number, self.spared = next(pool.numbers), pool.hold_only_what_is_lent()
        self.backward: Replayable | None = None
        self.blocks: GradientBlocks | None = None
        self.flags, self.gradients = library_flags.current(), functions.gradients
        # The saved tensors that the caller's own stand in for, by position among backward's arguments and the results.
        self.stand_ins: list[tuple[int, int]] = []
        self.weights = [
            weakref.ref(arg) for arg in args if isinstance(arg, Tensor) and arg.requires_grad and arg.is_leaf
        ]
        # Whether the pool holds what the last forward saved.
        self.has_saved = False
        # Weak references whose callbacks matter only while it lives.
        self.watches: list[Any] = []
        replay_stream = torch.cuda.current_stream(functions.device)
        with torch.inference_mode(False), torch.no_grad():
            static = [Shape.of(arg) if position in copied else arg for position, arg in enumerate(args)]
            shapes = (each for each in (*static, *tangents) if isinstance(each, Shape))
            uses = Uses() if any(shape.nbytes >= functions.tuning.min_redirected_bytes for shape in shapes) else None
            with stream_capture.on_side_stream(functions.device, with_workspaces=True) as side_stream:
                handle = next((half.graph.pool() for half in pool.halves), None) or torch.cuda.graph_pool_handle()
                self.forward = Replayable(functions.forward, static, handle, functions.outputs, uses)
                pool.halves.add(self.forward)
                results = enumerate(self.forward.results)
                self.token = next((n for n, (how, what) in results if how is Made.ONCE and _is_on_gpu(what)), None)
                taken = [self.forward.saved[position] for position in functions.saved] + list(tangents)
                held = list(filter(self.forward.is_in_pool, self.forward.saved)) if holds else None
                self.forward.saved.clear()
                stale = self._capture_backward(functions, taken, handle, uses, gives) if functions.backward else {}
                if self.backward and gives:
                    given = GradientBlocks(functions.device, handle, self.backward.owned)
                    self.blocks = given if given.claim() else None
            self.forward.plan_copies(uses, {}, functions.tuning)
            if self.backward:
                copies = {
                    at: copy
                    for at, (owner, copy) in stale.items()
                    if self.forward.placements.way_of(owner) is not Way.REDIRECTED
                }
                self.backward.plan_copies(uses, copies, functions.tuning)
        if held is not None:
            pool.held[self.number] = [x for x in held if self.forward.way_of(x) is not Way.REDIRECTED]
        blocks = allocator.blocks_of(handle)
        pool.nbytes = sum(block.size for block in blocks)
        if any(block.is_expandable for block in blocks):
            # The allocator unmaps these once the capture's stream is idle, where a replay may still be running.
            weakref.finalize(self, stream_capture.follow, side_stream, replay_stream).atexit = False

    def _capture_backward(
        self, functions: Functions, args: list[Any], handle: Any, uses: Uses | None, gives: bool
    ) -> dict[int, tuple[int | None, Tensor]]:
        """Gives the arguments that are the pool's copies of the caller's tensors, with their owners in forward."""
        assert functions.backward
        self.described = [position for position, arg in enumerate(args) if not isinstance(arg, Tensor)]
        self.description = tuple(arg.sizes if isinstance(arg, Shape) else arg for arg in describe(args, self.described))
        forward, stale = self.forward, {}
        for position in (n for n, arg in enumerate(args) if isinstance(arg, Tensor)):
            how, what = forward.results[number := (functions.outputs or 0) + functions.saved[position]]
            if how is not Made.ONCE and not (how is Made.ARGUMENT and forward.placements.way_of(what) is Way.PINNED):
                self.stand_ins.append((position, number))
                if forward.is_in_pool(args[position]):
                    stale[position] = forward.owner_of(args[position]), alias(args[position])
        record = partial(Replayable, functions.backward, args, handle, None, uses, gives)
        self.backward = backward = stream_capture.as_autograd_would(functions.device, record)
        if any(
            how is Made.VIEW and backward.placements.way_of(what[0]) is Way.PINNED for how, what in backward.results
        ):
            raise Uncapturable  # a gradient is a saved tensor itself
        return stale

    @cached_property
    def _lent_token(self) -> tuple[Lease, tuple[Any, ...]]:
        """One saved tensor stands for all. Autograd gets a new view of it each time, which is made from these."""
        assert self.token is not None
        token = self.forward.results[self.token][1]
        return Lease(token), (token, tuple(token.shape), token.stride(), 0)

    def run_forward(self, args: list[Any]) -> list[Any]:
        results = self.forward.replay(args)
        if self.token is not None:
            self.pool.leases[self.number], layout = self._lent_token
            results[self.token] = view(*layout)
        if self.backward:
            for position, number in self.stand_ins:
                self.backward.placements.expect(position, results[number])
        self.has_saved = not self.forward.placements.substitutes
        trace.replays += 1
        return results

    def run_backward(self, args: list[Any]) -> list[Any]:
        assert self.backward is not None
        self.has_saved = False
        if self.blocks:
            return self.backward.replay(args, lends=self.blocks.hand_over())
        if not self.adds():
            return self.backward.replay(args)
        accumulation, sources = Accumulation(len(self.gradients)), self.backward.sources
        added = {source: parts for source, parts in self._addable.items() if accumulation.takes(parts)}
        results = self.backward.replay(args, lends={source: sources[source] for source in added})
        places = {position: self.gradients[position] or 0 for parts in added.values() for position in parts}
        accumulation.add_all({position: results[place] for position, place in places.items()})
        for position, place in places.items():
            results[place] = accumulation.rest(position)
        return results

    def adds(self) -> bool:
        """Whether a weight has a `.grad`. Mostly none has, and this is the quickest way to know."""
        return any(getattr(weight(), "grad", None) is not None for weight in self.weights)

    @cached_property
    def _addable(self) -> dict[int, dict[int, torch.dtype]]:
        """The storages of backward's results that hold nothing but gradients, each given once, with their positions."""
        assert self.backward is not None
        counts, found = Counter(self.gradients), dict[int, dict[int, torch.dtype]]()
        positions = {place: position for position, place in enumerate(self.gradients) if counts[place] == 1}
        for source, places in self.backward.results_by_source().items():
            if all(place in positions for place in places):
                found[source] = {positions[place]: self.backward.sources[source].dtype for place in places}
        return found

    def serves(self, args: Sequence[Any]) -> bool:
        """Whether the backward graph was recorded for these saved values, this set of tangents and today's flags."""
        lent = self.pool.borrowers()
        if self.backward is None or not self.has_saved or (self.token is not None and self.number not in lent):
            return False
        if not lent - {self.number} <= self.spared:
            return False
        if describe(args, self.described) != self.description or self.backward.placements.moved(args):
            return False
        return library_flags.current() == self.flags


def describe(args: Sequence[Any], positions: Sequence[int]) -> tuple:
    """The sizes of the tensors at these positions, and the values of the rest."""
    return tuple([getattr(args[position], "shape", args[position]) for position in positions])


def _is_on_gpu(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_cuda and result.numel() > 0
