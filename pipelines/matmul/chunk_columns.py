"""chunk-columns: makes the gradient of an output layer's result a chunk of columns at a time, so it is never whole.

    %g = torch.aten.sub %p, %onehot : [8192, 49152]     %g0 = sub %p[:, :12288], %onehot[:, :12288]
    %dx = fusecut.matmul %g, %w                 ->      %dx0 = mm %g0, %w[:12288]
    %dw = fusecut.matmul (t %g), %x                     %dw[:12288] = mm (t %g0), %x
                                                        ...
                                                        %dx = %dx0 + ... + %dx3

This is for logits that the caller gets, which `chunk-loss` must leave. Chunks of rows would each add to the whole
gradient of the weight. Chunks of columns write their own parts of it, and add only to the narrow one of the input.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.matmul import is_plain as is_plain_matmul
from fusecut.pipelines.matmul.common import Matmul, Matrix, MatrixBuilder
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_TILE_COLUMNS = 256


def run(module: Module, options: Options) -> None:
    function = module.functions.get("backward")
    if function is None or not module.target.has_generator:
        return
    matmuls = (Matmul.of(node, module.target) for node in function.nodes)
    if gradients := dict.fromkeys(matmul.factors[0].root for matmul in matmuls if matmul and _narrows(matmul)):
        with MatrixBuilder(function, module.target) as builder:
            for gradient in gradients:
                if gradient in builder and (chunker := _Chunker(builder, gradient)).can_run():
                    chunker.run()


def _narrows(matmul: Matmul) -> bool:
    left, (_, terms, columns), tuning = matmul.factors[0], matmul.shape, matmul.target.tuning
    is_wide = isinstance(terms, int) and terms >= tuning.min_output_widening * expr.example(columns)
    return is_wide and left.inner == 1 and left.nbytes >= 2 * tuning.column_chunk_bytes


def _has_whole_rows(value: Value) -> bool:
    """Whether it is its root, but for the shape of the other dimensions."""
    layout, root = value.layout, value.root.layout
    is_whole = value.offset == 0 and layout.numel == root.numel and layout.is_contiguous and root.is_contiguous
    return is_whole and layout.rank > 1 and layout.sizes[-1:] == root.sizes[-1:]


def _pads_the_end(node: Node) -> bool:
    if node.target != aten.constant_pad_nd.default:
        return False
    before, after, *others = node.args[1]
    return before == 0 and isinstance(after, int) and 0 <= after < _TILE_COLUMNS and not any(others)


def _with_columns(layout: Layout, count: int) -> Layout:
    return Layout.contiguous((*layout.sizes[:-1], count), layout.dtype, layout.device)


class _Chunker:
    """`wide` are the ops that make the gradient, each column from the same one of its operands."""

    def __init__(self, builder: MatrixBuilder, gradient: Value) -> None:
        self.builder, self.gradient = builder, gradient
        found = graph.producers([gradient.node], through=self.keeps_columns) if gradient.node else set()
        self.wide = dict.fromkeys(node for node in builder.nodes if node in found and self.keeps_columns(node))
        self.wide = {node: None for node in self.wide if not node.is_view}
        readers = (reader for node in self.wide for reader, _ in builder.reads(node.result))
        self.readers: dict[Any, list[Value]] = {reader: [] for reader in readers if reader not in self.wide}

    def keeps_columns(self, node: Node) -> bool:
        if node.is_view:
            return True
        is_elementwise = facts.kind_of(node) is Kind.POINTWISE or _pads_the_end(node)
        if not is_elementwise or not node.operands or facts.why_not_fusable(node) or not _has_whole_rows(node.result):
            return False
        layout, whole = node.result.layout, self.gradient.layout
        lacks = whole.sizes[-1] - layout.sizes[-1]
        has_the_rows = expr.product(layout.sizes[:-1]) == expr.product(whole.sizes[:-1])
        return has_the_rows and isinstance(lacks, int) and 0 <= lacks < _TILE_COLUMNS

    def can_run(self) -> bool:
        if self.gradient.node not in self.wide or not isinstance(self.gradient.layout.sizes[-1], int):
            return False
        for value in (operand for node in self.wide for operand in node.operands if operand.layout):
            maker = value.root.node
            if maker in self.wide:
                if not _has_whole_rows(value):
                    return False
            elif maker and facts.kind_of(maker) is not Kind.LIBRARY and 2 * value.root.nbytes >= self.gradient.nbytes:
                return False  # that would be whole in its place
        return all(map(self.can_take_chunks, self.readers)) and self.builder.can_run_together(self.readers)

    def can_take_chunks(self, reader: Node | None) -> bool:
        if reader is None or len(read := [each for each in reader.operands if each.root.node in self.wide]) != 1:
            return False
        if reader.target == aten.sum.dim_IntList:
            over_rows = set(range(read[0].layout.rank - 1))
            return self.is_its_rows(read[0]) and facts.reduced_dims(reader) == over_rows
        is_plain = is_plain_matmul(reader) and reader.result.layout.is_contiguous
        matrix = Matrix.of(read[0]).by_rows if is_plain else None
        return matrix is not None and matrix.is_whole and matrix.sizes[1] == matrix.root.layout.sizes[-1]

    def is_its_rows(self, value: Value) -> bool:
        """As `_has_whole_rows`, but a matrix may leave out the padding."""
        if value.layout.rank != 2:
            return _has_whole_rows(value)
        matrix, columns = Matrix.of(value), value.root.layout.sizes[-1]
        lacks = columns - matrix.sizes[1]
        whole = replace(matrix, sizes=(matrix.sizes[0], columns))
        return whole.inner == 1 and whole.is_whole and isinstance(lacks, int) and lacks < _TILE_COLUMNS

    def run(self) -> None:
        builder, columns = self.builder, expr.example(self.gradient.layout.sizes[-1])
        self.last, tuning = builder.span(self.readers)[-1], builder.target.tuning
        # The last chunk takes what is left over, so it starts well before any padding.
        count = min(
            self.gradient.nbytes // tuning.column_chunk_bytes, tuning.max_column_chunks, columns // (3 * _TILE_COLUMNS)
        )
        if count < 2:
            return
        starts = [columns * number // count // _TILE_COLUMNS * _TILE_COLUMNS for number in range(count)]
        for self.start, self.stop in zip(starts, [*starts[1:], columns]):
            self.chunks: dict[Value, Value] = {}
            for node in self.wide:
                self.add_chunk(node)
            for reader, parts in self.readers.items():
                parts.append(self.read_chunk(reader, parts))
        for reader, parts in self.readers.items():
            builder.substitute(reader.result, self.joined(reader, parts))
        builder.restore_order()

    def add(self, like: Node, target: Any, args: list[Any], layout: Layout, **attrs: Any) -> Value:
        attrs |= {attr.RECOMPUTED: True} if attr.RECOMPUTED in like.attrs else {}
        node = like.derive(target, args, layout, **attrs)
        # As effects the matmuls keep their order. Fusion could otherwise make some wait for the last chunk.
        node.attrs |= {attr.EFFECT: True} if facts.kind_of(node) is Kind.LIBRARY else {}
        return self.builder.insert(node, self.last).result

    def count(self, layout: Layout) -> int:
        return min(self.stop, expr.example(layout.sizes[-1])) - self.start

    def chunk_of(self, like: Node, value: Value) -> Value:
        layout = value.layout
        if layout is None or not layout.rank or layout.sizes[-1] == 1:
            return value
        sizes = (*layout.sizes[:-1], self.count(layout))
        if (chunk := self.chunks.get(value.root)) is None:
            part = replace(layout, sizes=sizes, offset=self.start * layout.strides[-1])
            return self.add(like, graph.VIEW, [value], part)
        part = replace(_with_columns(layout, expr.example(chunk.layout.sizes[-1])), sizes=sizes)
        return chunk if part == chunk.layout else self.add(like, graph.VIEW, [chunk], part)

    def add_chunk(self, node: Node) -> None:
        args = remap(node.args, {value: self.chunk_of(node, value) for value in node.operands})
        layout = _with_columns(node.result.layout, self.count(node.result.layout))
        if _pads_the_end(node):
            args[1] = [0, layout.sizes[-1] - args[0].layout.sizes[-1]]
        self.chunks[node.result] = self.add(node, node.target, args, layout)

    def dimension(self, matmul: Node) -> tuple[int, int]:
        """Which factor is wide, and along which of its dimensions."""
        side = int(matmul.args[1].root.node in self.wide)
        return side, Matrix.of(matmul.args[side]).inner

    def read_chunk(self, reader: Node, parts: list[Value]) -> Value:
        layout = reader.result.layout
        if reader.target == aten.sum.dim_IntList:
            args = [self.chunk_of(reader, reader.args[0]), *reader.args[1:]]
            return self.add(reader, reader.target, args, _with_columns(layout, self.count(layout)))
        (side, dim), factors = self.dimension(reader), [Matrix.of(factor) for factor in reader.args[:2]]
        chunk, count = self.chunks[factors[side].root], self.count(factors[side].root.layout)
        rows = Matrix(chunk, 0, (factors[side].by_rows.sizes[0], count), (count, 1))
        factors[side] = rows if dim else rows.transposed
        if side != dim:
            factors[1 - side] = factors[1 - side].part(side, self.start, count)
        args = [self.builder.view(self.last, factor) for factor in factors]
        if side != dim:
            return self.add(reader, reader.target, [*args, None], layout)

        part = Matrix.of(reader.result).part(dim, self.start, count)
        window = {attr.WINDOW: replace(layout, sizes=part.sizes, offset=part.offset).text(with_sizes=True)}
        empty = [list(layout.sizes), list(layout.strides), layout.dtype, None, torch.device(layout.device), None]
        whole = parts[-1] if parts else self.add(reader, aten.empty_strided.default, empty, layout)
        if layout.dtype == chunk.layout.dtype:
            op, args = aten.addmm_.default, [whole, *args, 0, 1]
        else:
            narrow = Layout.contiguous(part.sizes, chunk.layout.dtype, layout.device)
            op, args = aten.copy_.default, [whole, self.add(reader, graph.MATMUL, [*args, None], narrow), False]
        return self.add(reader, graph.UPDATE, args, layout, **window, **{attr.OP: str(op)})

    def joined(self, reader: Node, parts: list[Value]) -> Value:
        layout = reader.result.layout
        if reader.target == aten.sum.dim_IntList:
            return self.add(reader, aten.cat.default, [parts, layout.rank - 1], layout)
        side, dim = self.dimension(reader)
        if side == dim:
            return parts[-1]

        def cast(value: Value, dtype: torch.dtype) -> Value:
            args = [value, dtype, None, None, None, False, None]
            return self.add(reader, aten._to_copy.default, args, replace(layout, dtype=dtype))

        def add(total: Value, part: Value) -> Value:
            return self.add(reader, aten.add.Tensor, [total, part, 1], total.layout)

        return cast(reduce(add, parts[1:], cast(parts[0], torch.float32)), layout.dtype)
