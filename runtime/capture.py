"""A forward function, and its backward, as CUDA graphs that share one memory pool.

Whatever the caller gets is copied out of the pool, so no replay overwrites it. Saved tensors stay in the pool, and
nothing that would overwrite them is replayed until autograd has let go of them. Where a saved tensor is an argument or
a result, autograd gets the caller's own tensor in its place, and so notices a write to it as it would without a graph.
Gradients that autograd only adds to a `.grad` are lent to it as saved tensors are.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Collection, Sequence, Set
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.runtime import library_flags, stream_capture, trace
from fusecut.runtime.host_support import tracked_view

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


def _place(tensor: Tensor) -> tuple:
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), Shape.of(tensor)


class _Made(Enum):
    """How a replay comes by one of its results."""

    ONCE = auto()  # a constant, or a saved tensor in the pool
    AGAIN = auto()  # an earlier result
    ARGUMENT = auto()
    VIEW = auto()  # of an argument or a copy
    TRACKED_VIEW = auto()


class _Half:
    """One graph. It reads some arguments from buffers in the pool, and the others where they were."""

    def __init__(self, run: Run, args: list[Any], pool: Any, count: int | None) -> None:
        """Takes over `args`, in which a `Shape` asks for a buffer.

        The first `count` results go to the caller, and the rest are left in `saved`.
        """
        self.graph = torch.cuda.CUDAGraph()
        with stream_capture.capturing(self.graph, pool), trace.recording() as self.kernels:
            self._place_arguments(args)
            results = run(args)

        # The storages that are copied at each replay. As owners they have negative numbers.
        self.sources: dict[int, Tensor] = {}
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
        # All views of a storage that is saved share one version counter.
        tracked = {what[0] for how, what in self.results[count:] if how is _Made.VIEW}
        self.results = [
            (_Made.TRACKED_VIEW if how is _Made.VIEW and what[0] in tracked else how, what)
            for how, what in self.results
        ]
        self.copies = _by_dtype(self.sources)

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
            self.owners[key] = ~len(self.sources), 0, result.dtype
            self.sources[self.owners[key][0]] = _whole(result)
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
        addresses = [args[position].data_ptr() for position in self.pinned]
        if addresses == self.addresses:
            return []
        return [position for position, a, b in zip(self.pinned, addresses, self.addresses) if a != b]

    def _copied_out(self) -> dict[int, Tensor]:
        owners: dict[int, Tensor] = {}
        for numbers, sources in self.copies:
            fresh = [_empty((len(source),), (1,), source.dtype) for source in sources]
            torch._foreach_copy_(fresh, sources)
            owners.update(zip(numbers, fresh))
        return owners

    def _lent(self, leases: list[StorageWeakRef]) -> dict[int, Tensor]:
        """The results where they are. Those of a dtype get one storage, which keeps the pool alive."""
        owners: dict[int, Tensor] = {}
        for numbers, sources in self.copies:
            like, addresses = sources[0], [source.data_ptr() for source in sources]
            start = min(filter(None, addresses), default=0)
            end = max(address + source.nbytes for address, source in zip(addresses, sources))
            span = _unowned(start, (end - start) // like.itemsize, like)
            span.untyped_storage().graph = self.graph  # type: ignore[attr-defined]
            leases.append(StorageWeakRef(span.untyped_storage()))
            for number, address, source in zip(numbers, addresses, sources):
                owners[number] = _view(span, source.shape, (1,), max(address - start, 0) // like.itemsize)
        return owners

    def replay(self, args: list[Any], leases: list[StorageWeakRef] | None = None) -> list[Any]:
        """Given a list for their `leases`, it does not copy its results."""
        for positions, buffers in self.buffers:
            torch._foreach_copy_(buffers, [args[position] for position in positions])
        self.graph.replay()
        for name in self.kernels if trace.recorders else ():
            trace.note(name)
        owners = dict(enumerate(args))
        args.clear()
        owners |= self._copied_out() if leases is None else self._lent(leases)
        results: list[Any] = []
        once, again, argument, view = _Made.ONCE, _Made.AGAIN, _Made.ARGUMENT, _Made.VIEW
        for how, what in self.results:
            if how is once:
                results.append(what)
            elif how is argument or how is again:
                results.append((owners if how is argument else results)[what])
            else:
                results.append((_view if how is view else tracked_view)(owners[what[0]], *what[1:]))
        return results


class Pool:
    """Memory that captures share, which it knows by their numbers.

    A capture may overwrite all of it, except the saved tensors that were held while it was recorded.
    """

    def __init__(self) -> None:
        self.halves: weakref.WeakSet[_Half] = weakref.WeakSet()
        self.leases: dict[int, StorageWeakRef] = {}
        self.held: dict[int, list[Any]] = {}
        self.numbers = itertools.count()

    def borrowers(self) -> Set[int]:
        """The captures whose saved tensors autograd has not let go of."""
        self.leases = {number: lease for number, lease in self.leases.items() if not lease.expired()}
        return self.leases.keys()

    def hold_only_what_is_lent(self) -> frozenset[int]:
        self.held = {number: self.held[number] for number in self.borrowers()}
        return frozenset(self.held)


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
    ) -> None:
        """Records the graphs, and runs nothing. If it `holds` its saved tensors, the next captures spare them."""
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
                    self._capture_backward(functions, functions.backward, taken, handle)
        if held is not None:
            pool.held[self.number] = held

    def _capture_backward(self, functions: Functions, backward: Run, args: list[Any], handle: Any) -> None:
        self.described = [position for position, arg in enumerate(args) if not isinstance(arg, Tensor)]
        self.description = tuple(arg.sizes if isinstance(arg, Shape) else arg for arg in describe(args, self.described))
        self.backward = _Half(backward, args, handle, None)
        if any(how is _Made.VIEW and what[0] in self.backward.pinned for how, what in self.backward.results):
            raise Uncapturable  # a gradient is a saved tensor itself
        unmoved = set(self.forward.pinned)
        for place, position in enumerate(self.backward.pinned):
            how, what = self.forward.results[number := (functions.outputs or 0) + functions.saved[position]]
            if how is not _Made.ONCE and not (how is _Made.ARGUMENT and what in unmoved):
                self.stand_ins.append((place, number))

    def run_forward(self, args: list[Any]) -> list[Any]:
        results = self.forward.replay(args)
        if self.token is not None:
            results[self.token] = lent = _alias(results[self.token])
            self.pool.leases[self.number] = StorageWeakRef(lent.untyped_storage())
        if self.backward:
            for place, number in self.stand_ins:
                self.backward.addresses[place] = results[number].data_ptr()
        self.has_saved = True
        trace.replays += 1
        return results

    def run_backward(self, args: list[Any]) -> list[Any]:
        assert self.backward is not None
        self.has_saved = False
        if self.spared or self.number in self.pool.held or not _gradients_are_only_added():
            return self.backward.replay(args)
        leases: list[StorageWeakRef] = []
        results = self.backward.replay(args, leases)
        self.pool.leases.update({next(self.pool.numbers): lease for lease in leases})
        return results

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


def _gradients_are_only_added() -> bool:
    """Whether autograd will add each gradient of the running backward to a `.grad`, and show it to no hook."""
    node = torch._C._current_autograd_node()
    if node is None or not torch.autograd._is_checkpoint_valid():  # which it is not if the caller names the inputs
        return False
    leaves = (getattr(following, "variable", None) for following, _ in node.next_functions if following)
    return all(leaf is not None and leaf.grad is not None and not leaf._backward_hooks for leaf in leaves)


def describe(args: Sequence[Any], positions: Sequence[int]) -> tuple:
    """The sizes of the tensors at these positions, and the values of the rest."""
    return tuple([getattr(args[position], "shape", args[position]) for position in positions])


def _is_on_gpu(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_cuda and result.numel() > 0
