"""Where a replay finds each tensor that it takes or gives. Its copies, its edits and its checks follow from this table.

The rows are numbered as owners: first the arguments, then the storages in which results lie.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from fusecut.runtime import torch_api
from fusecut.runtime.graphs.redirects import ALIGNMENT, Redirect
from fusecut.runtime.host_support import is_lazy

# The CUDA kernel of `_foreach_copy_` lacks some dtypes, such as the wider unsigned ones.
_COPIED_AT_ONCE = frozenset([torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool])


class Way(Enum):
    PINNED = auto()  # the graph uses the caller's tensor, which must be where it was
    COPIED = auto()  # into the pool before a replay, or out of it afterwards
    REDIRECTED = auto()  # the graph's kernels are pointed at the caller's tensor
    REFRESHED = auto()  # a saved tensor: it must be where forward left it, and backward reads a fresh copy of it


@dataclass
class Placement:
    way: Way
    # Its place in the pool, unless it is pinned.
    buffer: Tensor | None = None
    # Where a pinned or refreshed tensor must be.
    address: int = 0
    redirect: Redirect | None = None


class Placements:
    """A result that is lent, as a gradient that is handed over or added to a `.grad` is, is not copied."""

    def __init__(self, arity: int) -> None:
        self.arity = arity
        self.rows: dict[int, Placement] = {}
        # The last replay's copies of the arguments that kernels could not read where they were.
        self.substitutes: list[Tensor] = []

    def way_of(self, owner: int | None) -> Way | None:
        return self.rows[owner].way if owner in self.rows else None

    def _with(self, *ways: Way) -> dict[int, Any]:
        return {owner: row for owner, row in self.rows.items() if row.way in ways}

    def settle(self) -> None:
        """Call it once the rows are final. It puts them into the form in which a replay reads them fastest."""
        checked, copied = self._with(Way.PINNED, Way.REFRESHED), self._with(Way.COPIED, Way.REFRESHED)
        self.checked, self.addresses = list(checked), [row.address for row in checked.values()]
        self.places = {owner: place for place, owner in enumerate(checked)}
        self.redirected = self._with(Way.REDIRECTED)
        inward = {owner: row.buffer for owner, row in copied.items() if owner < self.arity}
        self.broadcast = {owner: buffer.stride() for owner, buffer in inward.items() if is_broadcast(buffer)}
        self.inward = _by_dtype((owner, without_repeats(buffer, buffer.stride())) for owner, buffer in inward.items())
        self.outward = _by_dtype((owner, row.buffer) for owner, row in copied.items() if owner >= self.arity)
        for _, (tensor, *_) in (*self.inward, *self.outward):
            # CUDA waits for all streams as it loads a kernel, and they are idle now.
            _copy_all([tensor.new_empty(1)], [tensor.new_empty(1)])

    def expect(self, owner: int, tensor: Tensor) -> None:
        self.addresses[self.places[owner]] = tensor.data_ptr()

    def moved(self, args: Sequence[Any]) -> list[int]:
        """The arguments that are not where they must be."""
        addresses = list(map(Tensor.data_ptr, map(args.__getitem__, self.checked)))
        if addresses == self.addresses:
            return []
        return [owner for owner, found, wanted in zip(self.checked, addresses, self.addresses) if found != wanted]

    def copy_in(self, args: Sequence[Any]) -> None:
        if self.broadcast:
            args = list(args)
            for owner, strides in self.broadcast.items():
                args[owner] = without_repeats(args[owner], strides)
        for owners, buffers in self.inward:
            _copy_all(buffers, [args[owner] for owner in owners])

    def redirect(self, tensors: Sequence[Any]) -> None:
        """`tensors` has one for each owner."""
        self.substitutes = []
        for owner, row in self.redirected.items():
            tensor = tensors[owner]
            if owner < self.arity and not _can_stand_for(tensor, row.buffer):
                self.substitutes.append(tensor := torch.empty_like(row.buffer).copy_(tensor))
            row.redirect.point_at(tensor.data_ptr())

    def copy_out(self, tensors: Sequence[Any], lent: Mapping[int, Tensor]) -> None:
        """`lent` is by the number of a result's storage."""
        for owners, buffers in self.outward:
            if pairs := [(tensors[n], buffer) for n, buffer in zip(owners, buffers) if n - self.arity not in lent]:
                _copy_all(*map(list, zip(*pairs)))


def is_broadcast(tensor: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def without_repeats(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Its first element along each dimension in which these strides are 0, as an expanded mask's are."""
    sizes = tuple(size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides))
    return tensor if sizes == tensor.shape else torch_api.view(tensor, sizes, tensor.stride(), 0)


def _by_dtype(tensors: Iterable[tuple[int, Tensor]]) -> list[tuple[list[int], list[Tensor]]]:
    """`_foreach_copy_` takes one launch only for tensors of one dtype."""
    groups: dict[torch.dtype, dict[int, Tensor]] = {}
    for owner, tensor in tensors:
        groups.setdefault(tensor.dtype, {})[owner] = tensor
    return [(list(group), list(group.values())) for group in groups.values()]


def _copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations[0].dtype in _COPIED_AT_ONCE:
        torch_api.foreach_copy_(destinations, sources)
    else:
        for destination, source in zip(destinations, sources):
            destination.copy_(source)


def _can_stand_for(tensor: Tensor, buffer: Tensor) -> bool:
    is_alike = tensor.stride() == buffer.stride() and tensor.dtype is buffer.dtype and not is_lazy(tensor)
    return is_alike and not tensor.is_conj() and tensor.data_ptr() % ALIGNMENT == 0
