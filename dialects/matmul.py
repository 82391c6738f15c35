"""`fusecut.matmul %left, %right, %summand`: the one op for `left @ right + summand`, and the one model of its time.

The factors are matrices, or equal batches of them, with any strides. The summand is None, or broadcasts to the result.
Sums run in at least float32, and the result may be of that dtype where the factors are halves.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target


def is_plain(node: Node | None) -> bool:
    """Whether it is a matmul of two matrices, with no summand."""
    return is_of_matrices(node) and node is not None and node.args[2] is None


def is_of_matrices(node: Node | None) -> bool:
    return node is not None and node.target == graph.MATMUL and node.result.layout.rank == 2


def operations(node: Node) -> Size:
    return 2 * node.result.layout.numel * node.args[0].layout.sizes[-1]


def as_aten(node: Node) -> tuple[Any, list[Any]]:
    """The overload that computes it, and that one's arguments."""
    (left, right, summand), dtype = node.args, node.result.layout.dtype
    widening = [dtype] if dtype != left.layout.dtype else []
    return graph.matmul_overload(node), [summand, left, right, *widening, 1, 1] if summand else [left, right, *widening]


def _corners(view: Value, columns: Size) -> tuple[Size, Size, Size] | None:
    """A view's first row, its first column and the one after its last, if it stays within its root's rows."""
    row = expr.exact_div(view.offset, columns) if view.offset else 0
    column: Size = 0
    if row is None:
        if not isinstance(view.offset, int) or not isinstance(columns, int):
            return None
        row, column = divmod(view.offset, columns)
    steps = zip(view.layout.sizes, view.layout.strides)
    stop = column + 1 + sum((size - 1) * step for size, step in steps if expr.exact_div(step, columns) is None)
    return (row, column, stop) if expr.at_most(stop, columns) else None


def columns_of(view: Value, columns: Size) -> range | None:
    """Those that a view reaches of a root whose rows are `columns` long. None unless they are known."""
    _, start, stop = _corners(view, columns) or (None,) * 3
    return range(start, stop) if isinstance(start, int) and isinstance(stop, int) else None


def with_pitch(view: Value, columns: Size, pitch: Size, offset: Size) -> Layout | None:
    """The layout of a view once its root's rows, each `columns` long, start `pitch` apart from `offset` on."""
    if pitch == columns:
        return view.layout.at(offset + view.offset)
    if (corners := _corners(view, columns)) is None:
        return None
    strides = (
        step if (rows := expr.exact_div(step, columns)) is None else rows * pitch for step in view.layout.strides
    )
    return replace(view.layout, strides=tuple(strides), offset=offset + corners[0] * pitch + corners[1])


@dataclass(frozen=True)
class Work:
    """What the time of a matmul depends on. Passes edit it to price one that they might make."""

    device: str
    batches: Size
    # Rows, terms of each sum, columns.
    shape: tuple[Size, ...]
    itemsize: int
    result_itemsize: int
    # Whether it reads a summand as large as its result.
    accumulates: bool = False
    is_aligned: bool = True

    @staticmethod
    def of(result: Value, left: Value, summand: Value | None = None) -> Work:
        *batches, rows, columns = result.layout.sizes
        sizes = expr.product(batches), (rows, left.layout.sizes[-1], columns)
        accumulates = summand is not None and summand.layout.sizes == result.layout.sizes and rows != 1
        return Work(result.layout.device, *sizes, left.layout.dtype.itemsize, result.layout.dtype.itemsize, accumulates)

    def seconds(self, target: Target) -> float:
        """In the library."""
        processor, tuning = target.processor(self.device), target.tuning
        batches, rows, terms, columns = map(expr.example, (self.batches, *self.shape))
        tiles = batches * -(-rows // tuning.matmul_tile) * -(-columns // tuning.matmul_tile)
        slowdown = 1 + tuning.matmul_split_slowdown * max(0.0, 1 - tiles / processor.multiprocessors)
        slowdown *= 1 if self.is_aligned else tuning.misaligned_slowdown
        arithmetic = 2 * batches * rows * terms * columns / matrix_rate(target, self.device, self.itemsize) * slowdown
        moved = self.itemsize * terms * (rows + columns) + self.result_itemsize * rows * columns * (
            1 + self.accumulates
        )
        busy = max(arithmetic, batches * moved / processor.bytes_per_second)
        return processor.launch_seconds + tuning.matmul_ramp_seconds + busy


def matrix_rate(target: Target, device: str, itemsize: int) -> float:
    """Floating-point operations a second, for elements of this size. float8 has twice the rate of halves."""
    processor = target.processor(device)
    if not processor.has_tensor_cores:
        return processor.matrix_rate
    return processor.matrix_rate * (target.tuning.full_precision_rate if itemsize > 2 else 2 / itemsize)
