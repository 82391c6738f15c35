"""What the passes over matmuls share: a description of a matmul, and edits that move a matrix."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusecut.dialects import facts, matmul
from fusecut.dialects.attention.ops import STEPS
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import expr, graph, signature
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Processor, Target

aten = torch.ops.aten

# Elements of half precision in the 16 bytes that the tensor-core kernels load at once.
ALIGNMENT = 8


@dataclass(frozen=True)
class Matrix:
    """Elements of a stored value. Equal for equal elements, whichever views led to them."""

    root: Value
    offset: Size
    sizes: tuple[Size, Size]
    strides: tuple[Size, Size]

    @staticmethod
    def of(value: Value) -> Matrix:
        """A vector is taken as one row."""
        sizes, strides = value.layout.sizes, value.layout.strides
        if len(sizes) == 1:
            sizes, strides = (1, *sizes), (sizes[0] * strides[0], *strides)
        return Matrix(value.root, value.offset, (sizes[0], sizes[1]), (strides[0], strides[1]))

    @property
    def transposed(self) -> Matrix:
        return replace(self, sizes=self.sizes[::-1], strides=self.strides[::-1])

    @property
    def inner(self) -> int:
        """The dimension whose elements are neighbours in memory."""
        return 0 if self.strides[0] == 1 and self.strides[1] != 1 else 1

    @property
    def by_rows(self) -> Matrix:
        """This matrix or its transpose, whichever is stored row by row."""
        return self if self.inner else self.transposed

    @property
    def nbytes(self) -> int:
        return expr.example(self.sizes[0] * self.sizes[1]) * self.root.layout.dtype.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether it holds each element of its root once."""
        rows = self.by_rows
        fills = self.root.layout.is_dense and self.root.layout.numel == self.sizes[0] * self.sizes[1]
        return fills and self.offset == 0 and rows.strides == (rows.sizes[1], 1)

    def part(self, dim: int, start: Size, size: Size) -> Matrix:
        sizes = (size, self.sizes[1]) if dim == 0 else (self.sizes[0], size)
        return replace(self, offset=self.offset + start * self.strides[dim], sizes=sizes)


@dataclass(frozen=True)
class Matmul:
    """`left @ right + bias`, in half precision on tensor cores. Its operands are read afresh, as edits move them."""

    node: Node
    target: Target

    @staticmethod
    def of(node: Node | None, target: Target) -> Matmul | None:
        if node is None or not matmul.is_of_matrices(node):
            return None
        result = node.result.layout
        if not target.processor(result.device).has_tensor_cores or result.dtype not in HALVES:
            return None
        if result.strides != (result.sizes[1], 1):
            return None
        if any(value.layout.numel == 0 for value in node.operands):
            return None
        return Matmul(node, target) if node.args[2] is None or node.args[2].layout.sizes == result.sizes[1:] else None

    @property
    def processor(self) -> Processor:
        return self.target.processor(self.node.result.layout.device)

    @property
    def bias(self) -> Matrix | None:
        return self.node.args[2] and Matrix.of(self.node.args[2])

    @property
    def factors(self) -> tuple[Matrix, Matrix]:
        return Matrix.of(self.node.args[0]), Matrix.of(self.node.args[1])

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        """Rows, terms of each sum, columns."""
        left, right = self.factors
        return (*left.sizes, right.sizes[1])

    def seconds(self, **changes: Any) -> float:
        """Its time, or that of one with these fields of `Work` changed."""
        return replace(matmul.Work.of(self.node.result, self.node.args[0]), **changes).seconds(self.target)


def copy_seconds(gpu: Processor, nbytes: int) -> float:
    return gpu.launch_seconds + 2 * nbytes / gpu.bytes_per_second if nbytes else 0.0


def comes_from_a_kernel(matrix: Matrix) -> bool:
    """Whether the kernel that computes it could as well write it into a larger matrix."""
    node = matrix.root.node
    if node is None or not matrix.is_whole or facts.kind_of(node) not in (Kind.POINTWISE, Kind.GATHER):
        return False
    return facts.why_not_fusable(node) is None


def accepts(reader: Node, value: Value, layout: Layout) -> bool:
    """Whether an op gives the same result, in the same layout, if this operand gets other strides."""
    if reader.target == graph.MATMUL:
        return True
    if reader.target in (*facts.ATTENTIONS, *STEPS):
        steps = [layout.offset, *layout.strides[:-1]]
        is_aligned = all(expr.exact_div(step, ALIGNMENT) is not None for step in steps)
        return is_aligned and any(reader.arg(name) is value for name in ("query", "key", "value"))
    if reader.target == graph.UPDATE and reader.args[0] is value:
        return False
    return facts.why_not_fusable(reader) is None


class MatrixBuilder(Builder):
    """The builder, with the edits that move a matrix."""

    def __init__(self, function: Graph, target: Target) -> None:
        super().__init__(function)
        self.target = target

    def matmuls(self) -> list[Matmul]:
        return [found for node in self.nodes if (found := Matmul.of(node, self.target))]

    def is_private(self, value: Value) -> bool:
        return len(self.users[value]) == 1 and value not in self.returned

    def view(self, before: Node, matrix: Matrix, as_vector: bool = False) -> Value:
        sizes, strides = matrix.sizes[as_vector:], matrix.strides[as_vector:]
        layout = replace(matrix.root.layout, sizes=sizes, strides=strides, offset=matrix.offset)
        if layout == matrix.root.layout and matrix.offset == 0:
            return matrix.root
        return self.add(before, graph.VIEW, [matrix.root], layout)

    def multiply(self, before: Node, left: Matrix, right: Matrix, bias: Matrix | None = None) -> Matrix:
        like = before.result.layout
        layout = Layout.contiguous((left.sizes[0], right.sizes[1]), like.dtype, like.device)
        args = [self.view(before, left), self.view(before, right), bias and self.view(before, bias, True)]
        return Matrix.of(self.add(before, graph.MATMUL, args, layout))

    def _layouts(self, matrix: Matrix, to: Matrix) -> dict[tuple[Node | None, Value], Layout | None]:
        """For each read of a whole matrix, the layout by which it could read `to` instead."""
        matrix, to = (matrix, to) if matrix.inner else (matrix.transposed, to.transposed)
        found = {}
        for reader, value in self.reads(matrix.root):
            layout = matmul.with_pitch(value, matrix.sizes[1], to.strides[0], to.offset)
            if layout and reader is None:
                # A gradient may be part of a larger tensor, but autograd copies one that has other strides.
                is_gradient = value not in signature.results(self.function).outputs
                layout = layout if is_gradient and layout.addresses_like(value.layout) else None
            found[reader, value] = layout if layout and (reader is None or accepts(reader, value, layout)) else None
        return found

    def needs_a_copy(self, result: Matrix, to: Matrix) -> bool:
        return None in self._layouts(result, to).values()

    def move_result(self, node: Node, to: Matrix) -> None:
        """Replaces a matmul's result by part of another, copied if some reader needs the layout that it had."""
        result = Matrix.of(node.result)
        if self.needs_a_copy(result, to):
            copy = self.add(
                node, aten.clone.default, [self.view(node, to), torch.contiguous_format], node.result.layout
            )
            self.substitute(node.result, copy)
        else:
            self.move_readers(result, to, lambda reader: True)

    def move_readers(self, matrix: Matrix, to: Matrix, chosen: Callable[[Node | None], bool]) -> None:
        """Lets those chosen readers of a whole matrix that can, read the same elements from `to`."""
        source = to.root.node
        assert source is not None
        for (reader, value), layout in self._layouts(matrix, to).items():
            if layout is not None and chosen(reader):
                view = self.add(reader or source, graph.VIEW, [to.root], layout)
                self.substitute(value, view, [reader])

    def substitute(self, old: Value, new: Value, readers: Iterable[Node | None] | None = None) -> None:
        """Makes readers, by default all, use another value. What is then unused goes."""
        self.replace(old, new, readers)
        self.erase_if_unused(old.node)

    def can_run_together(self, nodes: Collection[Node]) -> bool:
        """Whether none of these ops needs another, and no effect lies between them."""
        dependent: set[Node | None] = set()
        for node in self.span(nodes):
            needs_one = any(operand.node in dependent for operand in node.operands)
            if facts.has_effect(node) or (needs_one and node in nodes):
                return False
            if needs_one or node in nodes:
                dependent.add(node)
        return True

    def share(self, piece: Matrix, part: Matrix) -> None:
        """Lets what reads a piece read its copy in a larger matrix, so that the piece itself need not be stored."""
        producer, joiner = piece.root.node, part.root.node
        if producer is None or joiner is None or piece.root not in self or part.root not in self:
            return
        if not comes_from_a_kernel(piece) or producer.is_backward != joiner.is_backward:
            return
        between = set(self.span([producer, joiner]))
        if any(map(facts.has_effect, between)):
            staying = between
        else:
            staying = graph.producers([joiner], through=between.__contains__)
        self.move_readers(piece, part, lambda reader: reader is not None and reader not in staying)
        self.restore_order()
