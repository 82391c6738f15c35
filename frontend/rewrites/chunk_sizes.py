"""Into how many chunks of rows the result of a linear layer is cut."""

from __future__ import annotations

from torch import Tensor

from fusecut.frontend.rewrites.dynamo_graph import hint

# Each chunk costs one more pass over the weight's gradient, so chunks are large and few.
CHUNK_BYTES = 1 << 28
MAX_CHUNKS = 16

# With fewer rows for each of a trained weight's columns, the sum of its gradients takes more memory than chunks save.
MIN_ROWS_PER_COLUMN = 3


def count(logits: Tensor, itemsize: int, weight: Tensor | None = None) -> int:
    """Where `weight` is trained, there are two chunks, or none has fewer bytes than its float32 gradient."""
    elements = hint(logits.numel())
    most = elements and min(MAX_CHUNKS, elements // hint(logits.shape[-1]))
    if MIN_ROWS_PER_COLUMN and weight is not None and weight.requires_grad and logits.requires_grad:
        rows_per_column = elements // max(1, hint(weight.numel()))
        most = min(most, max(2, rows_per_column * itemsize // 4)) if rows_per_column >= MIN_ROWS_PER_COLUMN else 1
    return min(-(-elements * itemsize // CHUNK_BYTES), most)


def sizes(rows: int, chunks: int) -> list[int]:
    """The largest comes first, so that the others fit into the memory that it leaves."""
    size = rows // chunks
    return [rows - size * (chunks - 1), *[size] * (chunks - 1)]
