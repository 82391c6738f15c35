"""Makes the rewrites, passes and replays that wait for a large model on a GPU fire on a small one, or on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from fusecut.dialects.target import CPU, H100, Target, assuming, tuned

# Small matmuls are bound by arithmetic on it, as large ones are on an H100.
_SLOW_TENSOR_CORES = replace(H100, matrix_rate=1e9)
FORCED = Target(_SLOW_TENSOR_CORES, replace(CPU, has_tensor_cores=True, matrix_rate=1e9, bytes_per_second=2.8e12))


def _widening_addmm(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, **factors: float) -> Tensor:
    return torch.addmm(total, left.to(dtype), right.to(dtype), **factors)


@cache
def _widening_matmul_on_the_cpu() -> torch.library.Library | None:
    """`widen-matmuls` and `accumulate-gradients` call overloads that PyTorch may have only for CUDA."""
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", "CPU"):
        return None
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    library.impl("addmm.dtype", _widening_addmm, "CPU")
    library.impl("addmm.dtype_out", lambda *args, out, **factors: out.copy_(_widening_addmm(*args, **factors)), "CPU")
    return library


@contextmanager
def every_rewrite(chunk_bytes: int = 4096) -> Iterator[None]:
    """What is compiled in the block gets the tensor cores' passes, and has even small logits chunked."""
    _widening_matmul_on_the_cpu()
    chunks = tuned(row_chunk_bytes=chunk_bytes, column_chunk_bytes=chunk_bytes, min_rows_per_column=0)
    least = "min_accumulated_bytes", "min_added_gradient_bytes", "min_overwritten_bytes", "min_copied_out_bytes"
    with assuming(FORCED), chunks, tuned(**dict.fromkeys(least, 0)):
        yield


def skipping_dead_rows() -> AbstractContextManager[None]:
    """What is compiled in the block runs on its live rows wherever it can, whether or not that pays."""
    always = {"min_skipped_seconds": -1.0, "min_skipped_share": -1e9, "host_seconds_per_op": 0.0}
    # Small attention that is written out would stay two matmuls, which mix rows.
    return tuned(**always, live_row_multiple=4, min_dropped_ratio=0, max_carried_share=1e9, min_blocked_scores=0)


def generating_matmuls() -> AbstractContextManager[None]:
    """Each matmul that is compiled in the block is generated, with its epilogue, if a backend can run it."""
    return tuned(min_root_gain=-1.0, min_lone_gain=-1.0)
