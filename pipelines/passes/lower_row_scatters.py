"""lower-row-scatters: on a GPU, sums the gradient of a gather along short rows in shared memory.

    %y = torch.aten.gather %table, -1, %i
    %d = torch.aten.scatter_add zeros, -1, %i, %g       ->      %d = fusecut.row_scatter %i, %g, 512

That is the gradient of a bias by relative position. It needs no zeros and no atomics in global memory, and in half
precision it sums in float32.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.row_scatter import ROW_SCATTER
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values() if module.target.has_generator else ():
        if scatters := [node for node in function.nodes if _applies(node, module.target)]:
            with Builder(function) as builder:
                for node in (each for each in scatters if _is_checked(builder, each)):
                    _lower(builder, node)


def _uncast(value: Value) -> Value:
    return value.node.args[0] if value.node and value.node.target == aten._to_copy.default else value


def _lower(builder: Builder, scatter: Node) -> None:
    """Halves that were widened only for the scatter need not be."""
    source, last = scatter.arg("src"), scatter
    narrow, readers = _uncast(source).layout, [reader for reader, _ in builder.reads(scatter.result)]
    if len(readers) == 1 and readers[0] and readers[0].target == aten._to_copy.default and narrow.dtype in HALVES:
        cast, wanted = readers[0], replace(scatter.result.layout, dtype=narrow.dtype)
        if cast.args[0] is scatter.result and cast.result.layout == wanted and narrow.device == wanted.device:
            source, last = _uncast(source), cast
    args = [scatter.arg("index"), source, last.result.layout.sizes[-1]]
    builder.replace(last.result, builder.add(last, ROW_SCATTER, args, last.result.layout))
    builder.erase_if_unused(last)


def _is_along_rows(node: Node) -> bool:
    return node.arg("dim") in (-1, node.args[0].layout.rank - 1)


def _applies(node: Node, target: Target) -> bool:
    if node.overload != aten.scatter_add_.default or attr.WINDOW in node.attrs or attr.DETERMINISTIC in node.attrs:
        return False
    layout, index, source = node.result.layout, node.arg("index").layout, node.arg("src").layout
    fill, tuning = _uncast(node.args[0].root).root.node, target.tuning
    if not fill or fill.target != aten.full.default or fill.arg("fill_value") != 0 or not _is_along_rows(node):
        return False
    if layout.dtype not in (*HALVES, torch.float32) or not target.processor(layout.device).has_thread_blocks:
        return False
    if layout.rank < 2 or any(each.opaque is not None or each.numel == 0 for each in (layout, index, source)):
        return False
    if index.dtype != torch.int64 or not layout.is_contiguous or index.sizes != source.sizes:
        return False
    *rows, length = layout.sizes
    is_short = isinstance(length, int) and length <= tuning.shared_scatter_sums and index.sizes[:-1] == tuple(rows)
    # A few elements for each row, as a loss picks, are better written as a comparison, or left to atomics.
    return is_short and tuning.max_collected * expr.example(index.sizes[-1]) >= expr.example(length)


def _is_checked(builder: Builder, scatter: Node) -> bool:
    """Whether forward has a gather from rows of that length with the same index."""
    length = scatter.result.layout.sizes[-1]
    gathers = (node for node in builder.users[scatter.arg("index")] if node.target == aten.gather.default)
    return any(
        _is_along_rows(node) and not node.is_backward and node.args[0].layout.sizes[-1] == length for node in gathers
    )
