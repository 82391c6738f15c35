"""Lowers the size of chunks, for another try at a memory budget."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Module, Node
from fusecut.dialects.tuning import Tuning


def with_smaller_chunks(module: Module) -> Module | None:
    """A copy of a module that is as imported, if it has logits that could then be cut finer."""
    tuning = module.tuning
    rows, columns = (size // tuning.chunk_shrink for size in (tuning.row_chunk_bytes, tuning.column_chunk_bytes))
    nodes = (node for function in module.functions.values() for node in function.nodes)
    matmuls = (node for node in nodes if library.about(node.target).family is Family.MATMUL)
    largest = max((node.result.nbytes for node in matmuls if _widens(node, tuning)), default=0)
    if not min(rows, 2 * columns) < largest < tuning.max_row_chunks * tuning.row_chunk_bytes:
        return None
    finer = replace(tuning, row_chunk_bytes=rows, column_chunk_bytes=columns, max_column_chunks=tuning.max_row_chunks)
    # The thresholds that keep other passes from joining the chunks again must stay below one.
    below = ("max_bytes_delayed", "max_bundle_bytes", "min_overwritten_bytes", "min_accumulated_bytes")
    limits: dict[str, Any] = {name: min(getattr(tuning, name), rows // 3) for name in below}
    finer = replace(finer, **limits)
    return replace(module.copy(), target=replace(module.target, tuning=finer))


def _widens(matmul: Node, tuning: Tuning) -> bool:
    right = matmul.operands[-1].layout
    return bool(right) and expr.example(right.sizes[-1]) >= tuning.min_output_widening * expr.example(right.sizes[-2])
