"""align-matmuls: pads a matmul with zeros until the tensor-core kernels can load its rows.

                                                    %p = torch.aten.constant_pad_nd %w : [768, 50304]
    %y = fusecut.matmul %x, %w : [8192, 50257]  ->  %z = fusecut.matmul %x, %p : [8192, 50304]
                                                    %y = fusecut.view %z : [8192, 50257], strides [50304, 1]

Padding fuses with the kernel that makes the operand, and matmuls that share an operand share its padded form. Kernels
read the result through the view. If the caller or an unknown op gets the result, it is copied into eager's layout:
a block of rows at a time, if it is large and nothing else reads it.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Module, Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.matmul.common import (
    ALIGNMENT,
    Matmul,
    Matrix,
    MatrixBuilder,
    comes_from_a_kernel,
    copy_seconds,
)
from fusecut.pipelines.options import Options

aten = torch.ops.aten

# Half-precision elements in a line of the cache, and the rows in the library's largest tile.
_LINE, _TILE_ROWS = 64, 256


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with MatrixBuilder(function, module.target) as builder:
            aligner = _Aligner(builder)
            for matmul in builder.matmuls():
                aligner.align(matmul)
            for (matrix, _), padded in aligner.padded.items():
                _pad_row_sums(builder, matrix, padded)
                builder.share(matrix, replace(padded, sizes=matrix.sizes))


def _aligned(size: Size, tuning: Tuning) -> Size:
    if not isinstance(size, int) or size % ALIGNMENT == 0 or size == 1:
        return size
    unit = _LINE if size >= tuning.min_line_padded else ALIGNMENT
    return -(-size // unit) * unit


def _pad_row_sums(builder: MatrixBuilder, matrix: Matrix, padded: Matrix) -> None:
    """Pads the sums along rows that go into a padded matrix, as in softmax's gradient: one loop can then do both."""
    (rows, columns), width = matrix.sizes, padded.sizes[1]
    if width == columns or padded.sizes[0] != rows or not comes_from_a_kernel(matrix):
        return
    seen, stack = {matrix.root}, [matrix.root]
    while stack:
        node = stack.pop().node
        if node is None or facts.why_not_fusable(node) is not None:
            continue
        if node.target == aten.sum.dim_IntList:
            summed = node.args[0].layout
            is_alike = summed.numel == rows * columns and summed.sizes[-1] == columns
            if is_alike and facts.reduced_dims(node) == {summed.rank - 1}:
                layout = Layout.contiguous((*summed.sizes[:-1], width), summed.dtype, summed.device)
                wider = builder.add(node, aten.constant_pad_nd.default, [node.args[0], [0, width - columns], 0], layout)
                builder.substitute(node.args[0], wider, [node])
        elif facts.kind_of(node) is Kind.POINTWISE and node.result.layout.numel == rows * columns:
            fresh = [root for root in dict.fromkeys(operand.root for operand in node.operands) if root not in seen]
            seen.update(fresh)
            stack += fresh


class _Aligner:
    def __init__(self, builder: MatrixBuilder) -> None:
        self.builder, self.tuning = builder, builder.target.tuning
        # A matrix that is stored row by row and its new sizes -> its padded form.
        self.padded: dict[tuple[Matrix, tuple[Size, Size]], Matrix] = {}

    def align(self, matmul: Matmul) -> None:
        (left, right), bias, node = matmul.factors, matmul.bias, matmul.node
        (rows, terms, columns), gpu = matmul.shape, matmul.processor
        # Only a dimension along which some matrix is contiguous needs alignment.
        shape = (
            _aligned(rows, self.tuning) if left.inner == 0 else rows,
            _aligned(terms, self.tuning) if left.inner == 1 or right.inner == 0 else terms,
            _aligned(columns, self.tuning),
        )
        if shape == matmul.shape:
            return
        wanted = [(left, shape[:2]), (right, shape[1:]), *([(bias, (1, shape[2]))] if bias else [])]
        result = Matrix.of(node.result)
        copied = [matrix.nbytes for matrix, sizes in wanted if self._takes_a_pass(matrix, sizes)]
        is_resized = (shape[0], shape[2]) != result.sizes
        if is_resized and self.builder.needs_a_copy(result, replace(result, strides=(shape[2], 1))):
            copied.append(result.nbytes)
        before = matmul.seconds(is_aligned=False)
        if matmul.seconds(shape=shape) + sum(copy_seconds(gpu, size) for size in copied) >= before:
            return
        padded = [self._pad(node, matrix, sizes) for matrix, sizes in wanted]
        is_only_returned = all(reader is None for reader, _ in self.builder.reads(node.result))
        if (
            is_resized
            and is_only_returned
            and left.inner
            and isinstance(rows, int)
            and result.nbytes > self.tuning.padded_block_bytes
        ):
            self._multiply_in_blocks(node, *padded)
            return
        whole = self.builder.multiply(node, *padded)
        if is_resized:
            self.builder.move_result(node, replace(whole, sizes=result.sizes))
        else:
            self.builder.substitute(node.result, whole.root)
        self.builder.restore_order()

    def _multiply_in_blocks(self, node: Node, left: Matrix, *others: Matrix) -> None:
        """Copies the result out a block of rows at a time, so that it never exists twice."""
        builder, layout = self.builder, node.result.layout
        rows, columns = map(expr.example, layout.sizes)
        step = max(self.tuning.padded_block_bytes // (columns * layout.dtype.itemsize) // _TILE_ROWS, 1) * _TILE_ROWS
        args = [[rows, columns], list(layout.strides), layout.dtype, None, torch.device(layout.device), None]
        result = builder.add(node, aten.empty_strided.default, args, layout)
        for start in range(0, rows, step):
            count = min(step, rows - start)
            block = builder.multiply(node, left.part(0, start, count), *others).part(1, 0, columns)
            result = builder.add(node, graph.UPDATE, [result, builder.view(node, block), False], layout)
            window = replace(layout, sizes=(count, columns), offset=start * columns)
            assert result.node is not None
            result.node.attrs |= {attr.OP: str(aten.copy_.default), attr.WINDOW: window.text(with_sizes=True)}
        builder.substitute(node.result, result)
        builder.restore_order()

    def _takes_a_pass(self, matrix: Matrix, sizes: tuple[Size, Size]) -> bool:
        key = (matrix.by_rows, sizes if matrix.inner else sizes[::-1])
        return sizes != matrix.sizes and key not in self.padded and not comes_from_a_kernel(matrix)

    def _pad(self, before: Node, matrix: Matrix, sizes: tuple[Size, Size]) -> Matrix:
        if sizes == matrix.sizes:
            return matrix
        if matrix.inner == 0:
            return self._pad(before, matrix.transposed, sizes[::-1]).transposed
        if (matrix, sizes) not in self.padded:
            like = matrix.root.layout
            amounts = [0, sizes[1] - matrix.sizes[1], 0, sizes[0] - matrix.sizes[0]]
            args = [self.builder.view(before, matrix), amounts, 0]
            padded = self.builder.add(
                before, aten.constant_pad_nd.default, args, Layout.contiguous(sizes, like.dtype, like.device)
            )
            self.padded[matrix, sizes] = Matrix.of(padded)
        return self.padded[matrix, sizes]
