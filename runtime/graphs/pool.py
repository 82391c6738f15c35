"""The memory that CUDA graphs share, and the loans of it that keep a graph from replaying."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Set
from typing import Any

from torch import Tensor

from fusecut.runtime import torch_api


class Lease:
    """Tells whether anyone else holds, or has moved, the storage of a tensor. Make it while nobody does."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.unlent = self._state()

    def _state(self) -> tuple[int, ...]:
        return torch_api.storage_use_count(self.storage._cdata), sys.getrefcount(self.storage), self.storage.data_ptr()

    def expired(self) -> bool:
        return self._state() == self.unlent


class Pool:
    """Memory that captures share, which it knows by their numbers.

    A capture may overwrite all of it, except the saved tensors that were held while it was recorded.
    """

    def __init__(self) -> None:
        self.halves: weakref.WeakSet[Any] = weakref.WeakSet()
        self.leases: dict[int, Lease] = {}
        self.held: dict[int, list[Any]] = {}
        self.numbers, self.nbytes = itertools.count(), 0

    def borrowers(self) -> Set[int]:
        """The captures whose saved tensors autograd has not let go of."""
        self.leases = {number: lease for number, lease in self.leases.items() if not lease.expired()}
        return self.leases.keys()

    def hold_only_what_is_lent(self) -> frozenset[int]:
        self.held = {number: self.held[number] for number in self.borrowers()}
        return frozenset(self.held)
