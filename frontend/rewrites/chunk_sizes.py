"""Into how many chunks of rows the result of a linear layer is cut."""

from __future__ import annotations

from torch import Tensor

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.graphs.dynamo_graph import hint


def count(tuning: Tuning, logits: Tensor, itemsize: int, weight: Tensor | None = None) -> int:
    """Where `weight` is trained, there are two chunks, or none has fewer bytes than its float32 gradient."""
    elements = hint(logits.numel())
    most = elements and min(tuning.max_row_chunks, elements // hint(logits.shape[-1]))
    if tuning.min_rows_per_column and weight is not None and weight.requires_grad and logits.requires_grad:
        rows_per_column = elements // max(1, hint(weight.numel()))
        most = (
            min(most, max(2, rows_per_column * itemsize // 4)) if rows_per_column >= tuning.min_rows_per_column else 1
        )
    return min(-(-elements * itemsize // tuning.row_chunk_bytes), most)


def sizes(rows: int, chunks: int) -> list[int]:
    """The largest comes first, so that the others fit into the memory that it leaves."""
    size = rows // chunks
    return [rows - size * (chunks - 1), *[size] * (chunks - 1)]
