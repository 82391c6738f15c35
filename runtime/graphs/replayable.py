"""One function as a CUDA graph, with the way of its arguments into the graph's memory and of its results out of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.dialects.tuning import Tuning
from fusecut.runtime import torch_api, trace
from fusecut.runtime.graphs import stream_capture
from fusecut.runtime.graphs.placements import Placement, Placements, Way, is_broadcast
from fusecut.runtime.graphs.redirects import Uses
from fusecut.runtime.host_support import tracked_view

Run: TypeAlias = Callable[[list[Any]], list[Any]]
view, empty = torch_api.view, torch_api.empty_cuda


class Uncapturable(Exception):
    """The results cannot be taken out of the pool."""


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    @staticmethod
    def of(tensor: Tensor) -> Shape:
        return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _whole(tensor: Tensor) -> Tensor:
    """A storage in the pool, without keeping the allocator from handing it out again."""
    storage = tensor.untyped_storage()
    unowned = torch_api.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(unowned, 0, (storage.nbytes() // tensor.itemsize,), (1,))


def alias(tensor: Tensor) -> Tensor:
    return view(_whole(tensor), tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def dense_shape(tensor: Tensor) -> Shape:
    return Shape.of(torch.empty_like(tensor, device="meta"))


def _fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and Shape.of(tensor) == dense_shape(tensor)


def _place(tensor: Tensor) -> tuple:
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), Shape.of(tensor)


class Made(Enum):
    """How a replay comes by one of its results."""

    ONCE = auto()  # a constant, or a saved tensor in the pool
    AGAIN = auto()  # an earlier result
    ARGUMENT = auto()
    VIEW = auto()  # of an argument or a copy


class Replayable:
    """It reads some arguments from buffers in the pool, and the others where they were."""

    def __init__(
        self, run: Run, args: list[Any], pool: Any, count: int | None, uses: Uses | None, owns_results: bool = False
    ) -> None:
        """Takes over `args`, in which a `Shape` asks for a buffer.

        The first `count` results go to the caller, and the rest are left in `saved`. If it `owns_results`, `owned`
        keeps their memory allocated.
        """
        self.graph, self.arity, self.owns_results = torch.cuda.CUDAGraph(keep_graph=bool(uses)), len(args), owns_results
        with stream_capture.capturing(self.graph, pool), trace.recording() as self.kernels:
            self._place_arguments(args)
            with uses.watched(self.graph) if uses else nullcontext():
                results = run(args)
        if uses:
            self.graph.instantiate()

        # The storages that each replay copies or lends. As owners they are numbered after the arguments.
        self.sources: list[Tensor] = []
        self.owned: list[Tensor] = []
        count = len(results) if count is None else count
        self.saved = results[count:]
        self.results: list[tuple[Made, Any]] = []
        first_seen: dict[int, int] = {}
        for number, result in enumerate(results):
            if not isinstance(result, Tensor):
                self.results.append((Made.ONCE, result))
            elif number >= count and StorageWeakRef(result.untyped_storage()) not in self.owners:
                self.results.append((Made.ONCE, alias(result) if result.is_cuda else result))
            elif first_seen.setdefault(id(result), number) != number:
                self.results.append((Made.AGAIN, first_seen[id(result)]))
            else:
                self.results.append(self._from_an_owner(result, is_saved=number >= count))
        self.shapes = [Shape.of(source) for source in self.sources]
        self._plan_results(count)

    def plan_copies(self, uses: Uses | None, refreshed: dict[int, Tensor], tuning: Tuning) -> None:
        """Call it once both halves are recorded. Buffers and sources that can be redirected are not copied.

        `refreshed` are further places in the pool that each replay fills from its arguments.
        """
        rows = self.placements.rows
        for storage, (owner, *_) in self.owners.items():
            buffer, redirect = rows[owner].buffer, uses and uses.redirect_of(storage)
            least = tuning.min_redirected_argument_bytes if owner < self.arity else tuning.min_redirected_bytes
            if redirect and buffer is not None and buffer.nbytes >= least and not is_broadcast(buffer):
                rows[owner] = Placement(Way.REDIRECTED, buffer, redirect=redirect)
        rows |= {owner: Placement(Way.REFRESHED, buffer, rows[owner].address) for owner, buffer in refreshed.items()}
        self.placements.settle()

    def _plan_results(self, count: int) -> None:
        """A replay lists the owners, the constants and then the `views`, and takes its results at `picks`."""
        self.constants = [what for how, what in self.results if how is Made.ONCE]
        numbers = itertools.count(self.arity + len(self.sources))
        self.views: list[tuple[Any, ...]] = []
        self.picks: list[int] = []
        # All views of a storage that is saved share one version counter.
        tracked = {what[0] for how, what in self.results[count:] if how is Made.VIEW}
        wholes = {
            (self.arity + n, *shape[:2], 0) for n, shape in enumerate(self.shapes) if self.arity + n not in tracked
        }
        for how, what in self.results:
            if how is Made.ONCE:
                self.picks.append(next(numbers))
            elif how is not Made.VIEW:
                self.picks.append(self.picks[what] if how is Made.AGAIN else what)
            elif what in wholes:
                wholes.remove(what)
                self.picks.append(what[0])
            else:
                self.picks.append(self.arity + len(self.sources) + len(self.constants) + len(self.views))
                self.views.append((tracked_view if what[0] in tracked else view, *what))

    def _place_arguments(self, args: list[Any]) -> None:
        self.placements = Placements(self.arity)
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor):
                self.placements.rows[position] = Placement(Way.PINNED, address=arg.data_ptr())
            elif isinstance(arg, Shape):
                args[position] = empty(*arg)
                self.placements.rows[position] = Placement(Way.COPIED, alias(args[position]))
        tensors = {position: arg for position, arg in enumerate(args) if isinstance(arg, Tensor)}
        # Storage -> an argument that lies in it, and where.
        self.owners = {
            StorageWeakRef(arg.untyped_storage()): (position, arg.storage_offset(), arg.dtype)
            for position, arg in tensors.items()
        }
        self.places = {_place(arg): position for position, arg in tensors.items()}

    def _from_an_owner(self, result: Tensor, is_saved: bool) -> tuple[Made, Any]:
        if is_saved and _place(result) in self.places:
            return Made.ARGUMENT, self.places[_place(result)]
        if (key := StorageWeakRef(result.untyped_storage())) not in self.owners:
            self.owners[key] = self.arity + len(self.sources), 0, result.dtype
            whole = _whole(result)
            sizes, strides, _ = Shape.of(result if _fills_its_storage(result) else whole)
            self.sources.append(view(whole, sizes, strides, 0))
            self.placements.rows[self.owners[key][0]] = Placement(Way.COPIED, self.sources[-1])
            self.owned += [view(result, sizes, strides, -result.storage_offset())] if self.owns_results else []
        owner, offset, dtype = self.owners[key]
        if dtype != result.dtype or not result.is_cuda or result.is_conj() or result.is_neg():
            raise Uncapturable
        return Made.VIEW, (owner, tuple(result.shape), result.stride(), result.storage_offset() - offset)

    def owner_of(self, tensor: Tensor) -> int | None:
        """The argument or the source in whose storage it lies."""
        return self.owners.get(StorageWeakRef(tensor.untyped_storage()), [None])[0]

    def way_of(self, tensor: Tensor) -> Way | None:
        return self.placements.way_of(self.owner_of(tensor))

    def is_in_pool(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.way_of(value) is not Way.PINNED

    def results_by_source(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for number, (how, what) in enumerate(self.results):
            how, what = self.results[what] if how is Made.AGAIN else (how, what)
            if how is Made.VIEW and what[0] >= self.arity:
                found.setdefault(what[0] - self.arity, []).append(number)
        return found

    def _new_owners(self, lends: Mapping[int, Tensor]) -> list[Tensor]:
        return [lends[number] if number in lends else empty(*shape) for number, shape in enumerate(self.shapes)]

    def replay(self, args: list[Any], lends: Mapping[int, Tensor] = {}) -> list[Any]:
        """`lends` are tensors that lie where some of the sources do, which are then not copied."""
        placements = self.placements
        placements.copy_in(args)
        if values := args + self._new_owners(lends) if placements.redirected else None:
            placements.redirect(values)
        self.graph.replay()
        for name in self.kernels if trace.recorders else ():
            trace.note(name)
        values = values or args + self._new_owners(lends)
        placements.copy_out(values, lends)
        values += self.constants
        args.clear()
        for make, owner, sizes, strides, offset in self.views:
            values.append(make(values[owner], sizes, strides, offset))
        return list(map(values.__getitem__, self.picks))
