"""A forward function, and its backward, as CUDA graphs that share one memory pool.

Forward's results are copied out of the pool, so no replay overwrites them. Saved tensors stay in the pool, and
nothing that would overwrite them is replayed until autograd has let go of them. Where a saved tensor is an argument or
a result, autograd gets the caller's own tensor in its place, and so notices a write to it as it would without a graph.
Gradients are lent as saved tensors are if the caller drops them before each forward, or if autograd only adds them to
a `.grad`. Others are copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecut.runtime import library_flags, redirects, stream_capture, trace
from fusecut.runtime.pool import ADDED, GIVEN, Lease, Pool
from fusecut.runtime.redirects import Uses
from fusecut.runtime.replayable import Made, Replayable, Run, Shape, Uncapturable, view


class Functions(NamedTuple):
    forward: Run
    backward: Run | None
    # The caller keeps this many of forward's first results, or all.
    outputs: int | None
    # Backward's arguments before its tangents, as positions among forward's other results.
    saved: Sequence[int]
    # The arguments that forward writes, and those whose sizes or values may differ between calls.
    written: Collection[int]
    varying: Sequence[int]
    device: int
    # Given forward's arguments, the bytes that a budget leaves for copies of them.
    room: Callable[[Sequence[Any]], float] = lambda args: math.inf


class Capture:
    def __init__(
        self,
        functions: Functions,
        args: Sequence[Any],
        copied: Collection[int],
        tangents: Sequence[Shape | None],
        pool: Pool,
        holds: bool,
        gives: bool,
    ) -> None:
        """Records the graphs, and runs nothing. If it `holds` its saved tensors, the next captures spare them.

        If it `gives` its gradients, each is lent even where it will become a `.grad`.
        """
        self.pool, self.stream = pool, torch._C._cuda_getCurrentRawStream(functions.device)
        self.number, self.spared = next(pool.numbers), pool.hold_only_what_is_lent()
        self.backward: Replayable | None = None
        self.flags = library_flags.current()
        # The saved tensors that the caller's own stand in for: their places in `backward.addresses` and in the results.
        self.stand_ins: list[tuple[int, int]] = []
        # Whether the pool holds what the last forward saved.
        self.has_saved = False
        with torch.inference_mode(False), torch.no_grad():
            static = [Shape.of(arg) if position in copied else arg for position, arg in enumerate(args)]
            shapes = (each for each in (*static, *tangents) if isinstance(each, Shape))
            uses = Uses() if any(shape.nbytes >= redirects.MIN_BYTES for shape in shapes) else None
            with stream_capture.on_side_stream(functions.device, with_workspaces=True):
                torch.cuda.empty_cache()  # what the uncaptured calls held would lie idle beside the pool
                handle = next((half.graph.pool() for half in pool.halves), None) or torch.cuda.graph_pool_handle()
                self.forward = Replayable(functions.forward, static, handle, functions.outputs, uses)
                pool.halves.add(self.forward)
                results = enumerate(self.forward.results)
                self.token = next((n for n, (how, what) in results if how is Made.ONCE and _is_on_gpu(what)), None)
                taken = [self.forward.saved[position] for position in functions.saved] + list(tangents)
                held = list(filter(self.forward.is_in_pool, self.forward.saved)) if holds else None
                self.forward.saved.clear()
                if functions.backward:
                    self._capture_backward(functions, functions.backward, taken, handle, uses, gives)
        for half in filter(None, (self.forward, self.backward)):
            half.plan_copies(uses)
        if held is not None:
            pool.held[self.number] = [each for each in held if not self.forward.is_redirected(each)]

    def _capture_backward(
        self, functions: Functions, backward: Run, args: list[Any], handle: Any, uses: Uses | None, gives: bool
    ) -> None:
        self.described = [position for position, arg in enumerate(args) if not isinstance(arg, Tensor)]
        self.description = tuple(arg.sizes if isinstance(arg, Shape) else arg for arg in describe(args, self.described))
        self.backward = Replayable(backward, args, handle, None, uses, gives)
        if any(how is Made.VIEW and what[0] in self.backward.pinned for how, what in self.backward.results):
            raise Uncapturable  # a gradient is a saved tensor itself
        unmoved = set(self.forward.pinned)
        for place, position in enumerate(self.backward.pinned):
            how, what = self.forward.results[number := (functions.outputs or 0) + functions.saved[position]]
            if how is not Made.ONCE and not (how is Made.ARGUMENT and what in unmoved):
                self.stand_ins.append((place, number))

    @cached_property
    def _lent_token(self) -> tuple[Lease, tuple[Any, ...]]:
        """One saved tensor stands for all. Autograd gets a new view of it each time, which is made from these."""
        assert self.token is not None
        token = self.forward.results[self.token][1]
        return Lease([token]), (token, tuple(token.shape), token.stride(), 0)

    def run_forward(self, args: list[Any]) -> list[Any]:
        results = self.forward.replay(args)
        if self.token is not None:
            self.pool.leases[self.number], layout = self._lent_token
            results[self.token] = view(*layout)
        if self.backward:
            for place, number in self.stand_ins:
                self.backward.addresses[place] = results[number].data_ptr()
        self.has_saved = True
        trace.replays += 1
        return results

    def run_backward(self, args: list[Any]) -> list[Any]:
        assert self.backward is not None
        self.has_saved = False
        if self.backward.owns_results:
            self.pool.leases[GIVEN] = self.backward.lease
        elif not self.spared and self.number not in self.pool.held and _gradients_are_only_added():
            self.pool.leases[ADDED] = self.backward.lease
        else:
            return self.backward.replay(args)
        return self.backward.replay(args, lends=True)

    def serves(self, args: Sequence[Any]) -> bool:
        """Whether the backward graph was recorded for these saved values, this set of tangents and today's flags."""
        lent = self.pool.borrowers()
        if self.backward is None or not self.has_saved or (self.token is not None and self.number not in lent):
            return False
        if not lent - {self.number} <= self.spared:
            return False
        if describe(args, self.described) != self.description or self.backward.moved(args):
            return False
        return library_flags.current() == self.flags


def following_leaves() -> list[Tensor | None]:
    """Where the gradients of the running backward go: to a leaf, or to another node."""
    edges = getattr(torch._C._current_autograd_node(), "next_functions", ())
    return [getattr(following, "variable", None) for following, _ in edges if following]


def _gradients_are_only_added() -> bool:
    """Whether autograd will add each gradient of the running backward to a `.grad`, and show it to no hook."""
    if not torch.autograd._is_checkpoint_valid():  # which it is not if the caller names the inputs
        return False
    leaves = following_leaves() or [None]
    return all(leaf is not None and leaf.grad is not None and not leaf._backward_hooks for leaf in leaves)


def describe(args: Sequence[Any], positions: Sequence[int]) -> tuple:
    """The sizes of the tensors at these positions, and the values of the rest."""
    return tuple([getattr(args[position], "shape", args[position]) for position in positions])


def _is_on_gpu(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_cuda and result.numel() > 0
