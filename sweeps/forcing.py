"""Makes the rewrites, passes and replays that wait for a large model on a GPU fire on a small one, or on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import torch

from fusecut.dialects.target import CPU, H100, Target, assuming
from fusecut.frontend.rewrites import chunk_sizes
from fusecut.pipelines.matmul import chunk_columns

# Small matmuls are bound by arithmetic on it, as large ones are on an H100.
_SLOW_TENSOR_CORES = replace(H100, matrix_rate=1e9)
FORCED = Target(_SLOW_TENSOR_CORES, replace(CPU, has_tensor_cores=True, matrix_rate=1e9, bytes_per_second=2.8e12))


@cache
def _widening_matmul_on_the_cpu() -> torch.library.Library | None:
    """`widen-products` calls an overload that PyTorch may have only for CUDA."""
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", "CPU"):
        return None
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    return library


@contextmanager
def every_rewrite(chunk_bytes: int = 4096) -> Iterator[None]:
    """What is compiled in the block gets the tensor cores' passes, and has even small logits chunked."""
    _widening_matmul_on_the_cpu()
    with (
        assuming(FORCED),
        mock.patch.multiple(chunk_sizes, CHUNK_BYTES=chunk_bytes, MIN_ROWS_PER_COLUMN=0),
        mock.patch.object(chunk_columns, "CHUNK_BYTES", chunk_bytes),
    ):
        yield
