"""A forward function, and its backward, as CUDA graphs that share one memory pool.

Whatever the caller gets is copied out of the pool, so no replay overwrites it. Saved tensors stay in the pool, and
forward is not replayed again until autograd has let go of them.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.runtime import trace

Run: TypeAlias = Callable[[list[Any]], list[Any]]
_view, _empty = guards._reinterpret_tensor, guards._empty_strided_cuda


class Uncapturable(Exception):
    """The results cannot be taken out of the pool."""


def is_possible() -> bool:
    """A graph's memory comes from PyTorch's caching allocator, which memory checkers have people turn off."""
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1"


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


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _forget_workspaces(device: int) -> None:
    """After torch 2.11, destroying a graph frees the cuBLAS workspace of the stream that captured it, whichever other
    graphs use it. Destroying one now makes the next capture take a workspace from its own pool."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_side_stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            torch.zeros(1, device=device)
        finally:
            graph.capture_end()
    graph.reset()


class _Half:
    """One graph. It reads the arguments at `copied` from buffers of its own, and the others where they were."""

    def __init__(self, run: Run, args: list[Any], copied: Collection[int], pool: Any, count: int | None) -> None:
        """Takes over `args`. The first `count` results go to the caller, and the rest are left in `saved`."""
        self.graph = torch.cuda.CUDAGraph()
        self.buffers = _by_dtype({position: args[position] for position in copied})
        self.pinned = [n for n, arg in enumerate(args) if isinstance(arg, Tensor) and n not in copied]
        self.addresses = [args[position].data_ptr() for position in self.pinned]
        # Storage -> an argument that lies in it, and where.
        owners = {
            StorageWeakRef(arg.untyped_storage()): (position, arg.storage_offset(), arg.dtype)
            for position, arg in enumerate(args)
            if isinstance(arg, Tensor)
        }
        self.graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with trace.recording() as self.kernels:
                results = run(args)
        finally:
            self.graph.capture_end()

        # A result is a view of an argument, or of a copy that is made at each replay, numbered after the arguments.
        self.sources: dict[int, Tensor] = {}
        self.results: list[Any] = []
        first_seen: dict[int, int] = {}
        self.saved = results[len(results) if count is None else count :]
        for number, result in enumerate(results):
            if not isinstance(result, Tensor):
                self.results.append(("same", result))
                continue
            key, is_saved = StorageWeakRef(result.untyped_storage()), count is not None and number >= count
            if is_saved and (key not in owners or owners[key][0] not in self.pinned):
                self.results.append(("same", _alias(result) if result.is_cuda else result))
                continue
            if first_seen.setdefault(id(result), number) != number:
                self.results.append(("again", first_seen[id(result)]))
                continue
            if key not in owners:
                owners[key] = ~len(self.sources), 0, result.dtype
                self.sources[owners[key][0]] = _whole(result)
            owner, offset, dtype = owners[key]
            if dtype != result.dtype or not result.is_cuda or result.is_conj() or result.is_neg():
                raise Uncapturable
            self.results.append(
                ("view", (owner, tuple(result.shape), result.stride(), result.storage_offset() - offset))
            )
        self.copies = _by_dtype(self.sources)

    def moved(self, args: Sequence[Any]) -> list[int]:
        """The arguments that are not where the graph reads them."""
        addresses = [args[position].data_ptr() for position in self.pinned]
        if addresses == self.addresses:
            return []
        return [position for position, a, b in zip(self.pinned, addresses, self.addresses) if a != b]

    def replay(self, args: list[Any]) -> list[Any]:
        for positions, buffers in self.buffers:
            torch._foreach_copy_(buffers, [args[position] for position in positions])
        self.graph.replay()
        for name in self.kernels if trace.recorders else ():
            trace.note(name)
        owners = dict(enumerate(args))
        args.clear()
        for numbers, sources in self.copies:
            fresh = [_empty((len(source),), (1,), source.dtype) for source in sources]
            torch._foreach_copy_(fresh, sources)
            owners.update(zip(numbers, fresh))
        results: list[Any] = []
        for how, what in self.results:
            results.append(
                _view(owners[what[0]], *what[1:]) if how == "view" else what if how == "same" else results[what]
            )
        return results


class Pool:
    """Memory that captures share. While autograd holds what one of them saved, none may replay its forward."""

    def __init__(self) -> None:
        self.halves: weakref.WeakSet[_Half] = weakref.WeakSet()
        self.lease: StorageWeakRef | None = None

    @property
    def is_lent(self) -> bool:
        return self.lease is not None and not self.lease.expired()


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


class Capture:
    def __init__(
        self,
        functions: Functions,
        args: Sequence[Any],
        copied: Collection[int],
        tangents: Sequence[Shape | None],
        pool: Pool,
    ) -> None:
        """Records the graphs, and runs nothing."""
        self.pool, self.stream = pool, torch._C._cuda_getCurrentRawStream(functions.device)
        self.backward: _Half | None = None
        with torch.inference_mode(False), torch.no_grad():
            static = [_empty(*Shape.of(arg)) if position in copied else arg for position, arg in enumerate(args)]
            seeds = [shape and _empty(*shape) for shape in tangents]
            _forget_workspaces(functions.device)
            torch.cuda.synchronize(functions.device)
            torch.cuda.empty_cache()  # what the uncaptured calls held would lie idle beside the pool
            with torch.cuda.stream(_side_stream(functions.device)):
                handle = next((half.graph.pool() for half in pool.halves), None) or torch.cuda.graph_pool_handle()
                self.forward = _Half(functions.forward, static, copied, handle, functions.outputs)
                pool.halves.add(self.forward)
                results = enumerate(self.forward.results)
                self.token = next((n for n, (how, what) in results if how == "same" and _is_on_gpu(what)), None)
                taken = [self.forward.saved[position] for position in functions.saved] + seeds
                self.forward.saved.clear()
                if functions.backward:
                    self._capture_backward(functions.backward, taken, len(functions.saved), handle)

    def _capture_backward(self, backward: Run, args: list[Any], saved: int, handle: Any) -> None:
        copied = [position for position in range(saved, len(args)) if args[position] is not None]
        self.described = [*copied, *(position for position, arg in enumerate(args) if not isinstance(arg, Tensor))]
        self.description = describe(args, self.described)
        self.backward = _Half(backward, args, copied, handle, None)
        if any(how == "view" and what[0] in self.backward.pinned for how, what in self.backward.results):
            raise Uncapturable  # a gradient is a saved tensor itself

    def run_forward(self, args: list[Any]) -> list[Any]:
        results = self.forward.replay(args)
        if self.token is not None:
            results[self.token] = lent = _alias(results[self.token])
            self.pool.lease = StorageWeakRef(lent.untyped_storage())
        return results

    def serves(self, args: Sequence[Any]) -> bool:
        """Whether the backward graph was recorded for these saved values and this set of tangents."""
        if self.backward is None or (self.token is not None and not self.pool.is_lent):
            return False
        return describe(args, self.described) == self.description and not self.backward.moved(args)


def describe(args: Sequence[Any], positions: Sequence[int]) -> tuple:
    """The sizes of the tensors at these positions, and the values of the rest."""
    return tuple([getattr(args[position], "shape", args[position]) for position in positions])


def _is_on_gpu(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_cuda and result.numel() > 0
