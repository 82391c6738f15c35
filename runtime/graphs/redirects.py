"""Points a CUDA graph's kernels at the caller's own tensors, which spares copying those into and out of its pool.

Only fusecut's kernels can be edited so. A storage that anything else touches, in forward or in backward, is copied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusecut.runtime import cuda

# Kernels take every address to be a multiple of this.
ALIGNMENT = 16
# The one in use, if a capture is under way.
watching: list[Uses] = []


def _storages(tree: Any) -> list[StorageWeakRef]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, Tensor) and torch._C._has_storage(each))
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


class Redirect:
    """The parameters of kernels that point into one storage."""

    def __init__(self, address: int) -> None:
        self.address = address
        # Each with the parameter's position, and its distance from the start of the storage.
        self.launches: list[tuple[cuda.CapturedLaunch, int, int]] = []

    def point_at(self, address: int) -> None:
        if address != self.address:
            self.address = 0  # in case an edit fails
            for launch, position, offset in self.launches:
                launch.set_parameter(position, address + offset)
            self.address = address


class Uses(TorchDispatchMode):
    """Which kernels use each storage in the graphs of one capture."""

    def __init__(self) -> None:
        super().__init__()
        self.redirects: dict[StorageWeakRef, Redirect] = {}
        self.foreign: set[StorageWeakRef] = set()
        self.launches: list[cuda.CapturedLaunch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.foreign.update(_storages((args, kwargs, results)))
        return results

    @contextmanager
    def watched(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """The block records into `graph`, which must keep its template."""
        watching.append(self)
        try:
            with self, cuda.listing_launches(graph, self.launches):
                yield
        finally:
            watching.clear()

    def note_kernel(self, args: Sequence[Any]) -> None:
        """Call it after a kernel has been queued, with what it was given."""
        tensors = defaultdict(list)
        for tensor in (arg for arg in args if isinstance(arg, Tensor) and arg.numel()):
            tensors[tensor.data_ptr()].append(tensor)
        self.foreign.update(_storages([found for address, found in tensors.items() if address % ALIGNMENT]))
        for launch in self.launches:
            for position, address in enumerate(launch.pointers):
                for tensor in tensors[address][:1]:
                    storage = tensor.untyped_storage()
                    redirect = self.redirects.setdefault(StorageWeakRef(storage), Redirect(storage.data_ptr()))
                    redirect.launches.append((launch, position, address - storage.data_ptr()))
        self.launches.clear()

    def redirect_of(self, storage: StorageWeakRef) -> Redirect | None:
        return None if storage in self.foreign else self.redirects.get(storage)


def note_foreign(*args: Any) -> None:
    """Call it with the arguments of code that may launch kernels of its own, such as Triton's."""
    for uses in watching:
        uses.foreign.update(_storages(args))
