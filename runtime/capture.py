"""A forward function, and its backward, as CUDA graphs that share one memory pool.

Forward's results are copied out of the pool, so no replay overwrites them. Saved tensors stay in the pool, and
nothing that would overwrite them is replayed until autograd has let go of them. Where a saved tensor is an argument or
a result, autograd gets the caller's own tensor in its place, and so notices a write to it as it would without a graph.
Gradients are lent as saved tensors are if the caller drops them before each forward, or if autograd only adds them to
a `.grad`. Others are copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.runtime import library_flags, stream_capture, trace
from fusecut.runtime.host_support import tracked_view
from fusecut.runtime.pool import ADDED, GIVEN, Lease, Pool

Run: TypeAlias = Callable[[list[Any]], list[Any]]
_view, _empty = guards._reinterpret_tensor, guards._empty_strided_cuda


class Uncapturable(Exception):
    """The results cannot be taken out of the pool."""


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> Shape:
        return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _unowned(address: int, length: int, like: Tensor) -> Tensor:
    """Elements of the pool, without keeping the allocator from handing them out again during capture."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, length * like.itemsize)
    return like.new_empty(0).set_(storage, 0, (length,), (1,))


def _whole(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    return _unowned(storage.data_ptr(), storage.nbytes() // tensor.itemsize, tensor)


def _alias(tensor: Tensor) -> Tensor:
    return _view(_whole(tensor), tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _by_dtype(tensors: dict[int, Tensor]) -> list[tuple[list[int], list[Tensor]]]:
    """`_foreach_copy_` takes one launch only for tensors of one dtype."""
    groups: dict[torch.dtype, list[int]] = {}
    for number, tensor in tensors.items():
        groups.setdefault(tensor.dtype, []).append(number)
    return [(numbers, [tensors[number] for number in numbers]) for numbers in groups.values()]


def dense_shape(tensor: Tensor) -> Shape:
    return Shape.of(torch.empty_like(tensor, device="meta"))


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and Shape.of(tensor) == dense_shape(tensor)


def _place(tensor: Tensor) -> tuple:
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), Shape.of(tensor)


class _Made(Enum):
    """How a replay comes by one of its results."""

    ONCE = auto()  # a constant, or a saved tensor in the pool
    AGAIN = auto()  # an earlier result
    ARGUMENT = auto()
    VIEW = auto()  # of an argument or a copy


class _Half:
    """One graph. It reads some arguments from buffers in the pool, and the others where they were."""

    def __init__(self, run: Run, args: list[Any], pool: Any, count: int | None, owns_results: bool = False) -> None:
        """Takes over `args`, in which a `Shape` asks for a buffer.

        The first `count` results go to the caller, and the rest are left in `saved`. If it `owns_results`, their
        memory stays allocated, so that a borrower who never returns one keeps only that much of the pool.
        """
        self.graph, self.arity, self.owns_results = torch.cuda.CUDAGraph(), len(args), owns_results
        with stream_capture.capturing(self.graph, pool), trace.recording() as self.kernels:
            self._place_arguments(args)
            results = run(args)

        # The storages that each replay copies or lends. As owners they are numbered after the arguments.
        self.sources: list[Tensor] = []
        count = len(results) if count is None else count
        self.saved = results[count:]
        self.results: list[tuple[_Made, Any]] = []
        first_seen: dict[int, int] = {}
        for number, result in enumerate(results):
            if not isinstance(result, Tensor):
                self.results.append((_Made.ONCE, result))
            elif number >= count and StorageWeakRef(result.untyped_storage()) not in self.owners:
                self.results.append((_Made.ONCE, _alias(result) if result.is_cuda else result))
            elif first_seen.setdefault(id(result), number) != number:
                self.results.append((_Made.AGAIN, first_seen[id(result)]))
            else:
                self.results.append(self._from_an_owner(result, is_saved=number >= count))
        self.shapes = [Shape.of(source) for source in self.sources]
        self.copies = _by_dtype(dict(enumerate(self.sources)))
        self._plan_results(count)

    def _plan_results(self, count: int) -> None:
        """A replay lists the owners, the constants and then the `views`, and takes its results at `picks`."""
        self.constants = [what for how, what in self.results if how is _Made.ONCE]
        numbers = itertools.count(self.arity + len(self.sources))
        self.views: list[tuple[Any, ...]] = []
        self.picks: list[int] = []
        # All views of a storage that is saved share one version counter.
        tracked = {what[0] for how, what in self.results[count:] if how is _Made.VIEW}
        wholes = {
            (self.arity + n, *shape[:2], 0) for n, shape in enumerate(self.shapes) if self.arity + n not in tracked
        }
        for how, what in self.results:
            if how is _Made.ONCE:
                self.picks.append(next(numbers))
            elif how is not _Made.VIEW:
                self.picks.append(self.picks[what] if how is _Made.AGAIN else what)
            elif what in wholes:
                wholes.remove(what)
                self.picks.append(what[0])
            else:
                self.picks.append(self.arity + len(self.sources) + len(self.constants) + len(self.views))
                self.views.append((tracked_view if what[0] in tracked else _view, *what))

    def _place_arguments(self, args: list[Any]) -> None:
        self.pinned = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.addresses = [args[position].data_ptr() for position in self.pinned]
        copied = [position for position, arg in enumerate(args) if isinstance(arg, Shape)]
        for position in copied:
            args[position] = _empty(*args[position])
        self.buffers = _by_dtype({position: _alias(args[position]) for position in copied})
        tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        # Storage -> an argument that lies in it, and where.
        self.owners = {
            StorageWeakRef(arg.untyped_storage()): (position, arg.storage_offset(), arg.dtype)
            for position, arg in tensors.items()
        }
        self.places = {_place(arg): position for position, arg in tensors.items()}

    def _from_an_owner(self, result: Tensor, is_saved: bool) -> tuple[_Made, Any]:
        if is_saved and _place(result) in self.places:
            return _Made.ARGUMENT, self.places[_place(result)]
        if (key := StorageWeakRef(result.untyped_storage())) not in self.owners:
            self.owners[key] = self.arity + len(self.sources), 0, result.dtype
            whole = _whole(result)
            sizes, strides, _ = Shape.of(result if _fills_its_storage(result) else whole)
            base = result if self.owns_results else whole
            self.sources.append(_view(base, sizes, strides, -base.storage_offset()))
        owner, offset, dtype = self.owners[key]
        if dtype != result.dtype or not result.is_cuda or result.is_conj() or result.is_neg():
            raise Uncapturable
        return _Made.VIEW, (owner, tuple(result.shape), result.stride(), result.storage_offset() - offset)

    def is_in_pool(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        owner = self.owners.get(StorageWeakRef(value.untyped_storage()))
        return owner is None or owner[0] not in self.pinned

    def moved(self, args: Sequence[Any]) -> list[int]:
        """The arguments that are not where the graph reads them."""
        addresses = list(map(Tensor.data_ptr, map(args.__getitem__, self.pinned)))
        if addresses == self.addresses:
            return []
        return [position for position, a, b in zip(self.pinned, addresses, self.addresses) if a != b]

    @cached_property
    def lease(self) -> Lease:
        """Of its results. One that is not owned keeps the whole pool alive."""
        for source in () if self.owns_results else self.sources:
            source.untyped_storage().graph = self.graph  # type: ignore[attr-defined]
        return Lease(self.sources)

    def replay(self, args: list[Any], lends: bool = False) -> list[Any]:
        for positions, buffers in self.buffers:
            torch._foreach_copy_(buffers, [args[position] for position in positions])
        self.graph.replay()
        for name in self.kernels if trace.recorders else ():
            trace.note(name)
        if lends:
            owners = [
                _view(source, sizes, strides, 0) for source, (sizes, strides, _) in zip(self.sources, self.shapes)
            ]
        else:
            owners = list(itertools.starmap(_empty, self.shapes))
            for numbers, sources in self.copies:
                torch._foreach_copy_([owners[number] for number in numbers], sources)
        values = args + owners + self.constants
        args.clear()
        for make, owner, sizes, strides, offset in self.views:
            values.append(make(values[owner], sizes, strides, offset))
        return list(map(values.__getitem__, self.picks))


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
        self.backward: _Half | None = None
        self.flags = library_flags.current()
        # The saved tensors that the caller's own stand in for: their places in `backward.addresses` and in the results.
        self.stand_ins: list[tuple[int, int]] = []
        # Whether the pool holds what the last forward saved.
        self.has_saved = False
        with torch.inference_mode(False), torch.no_grad():
            static = [Shape.of(arg) if position in copied else arg for position, arg in enumerate(args)]
            with stream_capture.on_side_stream(functions.device, with_workspaces=True):
                torch.cuda.empty_cache()  # what the uncaptured calls held would lie idle beside the pool
                handle = next((half.graph.pool() for half in pool.halves), None) or torch.cuda.graph_pool_handle()
                self.forward = _Half(functions.forward, static, handle, functions.outputs)
                pool.halves.add(self.forward)
                results = enumerate(self.forward.results)
                self.token = next((n for n, (how, what) in results if how is _Made.ONCE and _is_on_gpu(what)), None)
                taken = [self.forward.saved[position] for position in functions.saved] + list(tangents)
                held = list(filter(self.forward.is_in_pool, self.forward.saved)) if holds else None
                self.forward.saved.clear()
                if functions.backward:
                    self._capture_backward(functions, functions.backward, taken, handle, gives)
        if held is not None:
            pool.held[self.number] = held

    def _capture_backward(self, functions: Functions, backward: Run, args: list[Any], handle: Any, gives: bool) -> None:
        self.described = [position for position, arg in enumerate(args) if not isinstance(arg, Tensor)]
        self.description = tuple(arg.sizes if isinstance(arg, Shape) else arg for arg in describe(args, self.described))
        self.backward = _Half(backward, args, handle, None, gives)
        if any(how is _Made.VIEW and what[0] in self.backward.pinned for how, what in self.backward.results):
            raise Uncapturable  # a gradient is a saved tensor itself
        unmoved = set(self.forward.pinned)
        for place, position in enumerate(self.backward.pinned):
            how, what = self.forward.results[number := (functions.outputs or 0) + functions.saved[position]]
            if how is not _Made.ONCE and not (how is _Made.ARGUMENT and what in unmoved):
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
            self.pool.leases[self.number], view = self._lent_token
            results[self.token] = _view(*view)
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
