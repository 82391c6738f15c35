"""`fusecut.matmul %left, %right, %summand`: the one op for `left @ right + summand`, and the one model of its time.

The factors are matrices, or equal batches of them, with any strides. The summand is None, or broadcasts to the result.
Sums run in at least float32, and the result may be of that dtype where the factors are halves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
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
