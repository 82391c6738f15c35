"""Finds the ops around a widening matmul, such as an MLP's, that treat each row alone.

A row is a position in all dimensions but the last. Values that are wider than the matmul's input must be needed by
these ops only, so that they need never be whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import pairwise

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.matmul import is_of_matrices
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.matmul.common import Matrix

aten = torch.ops.aten


class Role(Enum):
    BY_ROW = auto()  # each row of its result comes from the same row of its operands
    OVER_ROWS = auto()  # its result is a sum over rows, as a weight's gradient is


@dataclass(frozen=True)
class RowOp:
    role: Role
    # For each tensor operand that has rows: it as a matrix of those, and whether the op reads the transpose of that.
    operands: dict[Value, tuple[Matrix, bool]]


@dataclass(frozen=True)
class Chain:
    rows: int
    ops: dict[Node, RowOp]


def widening(nodes: Iterable[Node], tuning: Tuning) -> list[Node]:
    """The matmuls that widen the widest input of their number of rows. The others are adapters."""
    found = [node for node in nodes if _widens(node, tuning)]
    most = dict(sorted((node.result.layout.sizes[0], _terms(node)) for node in found))
    return [node for node in found if _terms(node) == most[node.result.layout.sizes[0]]]


def _widens(node: Node, tuning: Tuning) -> bool:
    if not is_of_matrices(node) or node.result.nbytes < tuning.min_chunked_activation_bytes:
        return False
    rows, columns = node.result.layout.sizes
    return isinstance(rows, int) and _terms(node) < expr.example(columns) <= tuning.max_mlp_widening * _terms(node)


def _terms(matmul: Node) -> int:
    return expr.example(matmul.args[1].layout.sizes[0])


def _as_rows(value: Value, rows: int) -> Matrix | None:
    layout = value.layout
    if layout.opaque is not None or layout.rank < 2 or expr.product(layout.sizes[:-1]) != rows:
        return None
    leading = [(size, stride) for size, stride in zip(layout.sizes[:-1], layout.strides) if size != 1]
    if any(outer != size * stride for (_, outer), (size, stride) in pairwise(leading)):
        return None
    return Matrix(value.root, value.offset, (rows, layout.sizes[-1]), (leading[-1][1], layout.strides[-1]))


def wide_ops(nodes: Collection[Node], tuning: Tuning) -> set[Node]:
    """Those whose results have the rows of a widening matmul, and are wider than its input."""
    inputs = {(expr.example(node.result.layout.sizes[0]), _terms(node)) for node in widening(nodes, tuning)}
    single = (node for node in nodes if len(node.results) == 1 and node.result.layout)
    return {node for node in single if any(_is_wide(node.result, *each) for each in inputs) and not node.callees}


def _is_wide(value: Value, rows: int, narrow: int) -> bool:
    return _as_rows(value, rows) is not None and expr.example(value.layout.sizes[-1]) > narrow


def _row_op(node: Node, rows: int) -> RowOp | None:
    tensors = [value for value in node.operands if value.layout]
    if len(node.results) != 1 or not node.result.layout or not node.result.layout.is_dense:
        return None
    result, found = node.result.layout, {value: _as_rows(value, rows) for value in tensors}
    if is_of_matrices(node):
        left, right, *bias = node.operands
        if len(set(tensors)) < len(tensors) or (left.layout.sizes[0] == rows) == (left.layout.sizes[1] == rows):
            return None
        if left.layout.sizes[1] == rows:
            operands = {left: (Matrix.of(left).transposed, True), right: (Matrix.of(right), False)}
            return None if bias else RowOp(Role.OVER_ROWS, operands)
        chosen = [left, *(each for each in bias if each.layout.sizes[:-1] == (rows,))]
    elif facts.why_not_fusable(node) is not None or not result.rank:
        return None
    elif node.target == aten.sum.dim_IntList:
        matrix, is_over_rows = found[tensors[0]], facts.reduced_dims(node) == set(range(tensors[0].layout.rank - 1))
        return RowOp(Role.OVER_ROWS, {tensors[0]: (matrix, False)}) if matrix and is_over_rows else None
    elif node.target == aten.cat.default and node.arg("dim") in (-1, result.rank - 1):
        chosen = tensors
    elif facts.kind_of(node) is Kind.POINTWISE and tensors and len(facts.operands_read(node)) == len(node.operands):
        chosen = [value for value in tensors if expr.product(value.layout.sizes[:-1]) != 1]
    else:
        return None
    matrices = {value: matrix for value in chosen if (matrix := found[value])}
    if len(matrices) < len(set(chosen)) or not result.is_contiguous or not _as_rows(node.result, rows):
        return None
    return RowOp(Role.BY_ROW, {value: (matrix, False) for value, matrix in matrices.items()})


def _keeps_to_its_rows(matrix: Matrix) -> bool:
    """Whether its row i lies within row i of its root."""
    width = matrix.root.layout.sizes[-1]
    end = matrix.offset + (matrix.sizes[1] - 1) * matrix.strides[1] + 1
    return matrix.strides[0] == width and expr.at_most(end, width)


def chain_around(builder: Builder, matmul: Node) -> Chain | None:
    rows, narrow = expr.example(matmul.result.layout.sizes[0]), _terms(matmul)

    is_wide = partial(_is_wide, rows=rows, narrow=narrow)
    ops: dict[Node, RowOp] = {}
    waiting: list[Node | None] = [matmul]
    while waiting:
        if (node := waiting.pop()) not in ops:
            if node is None or (op := _row_op(node, rows)) is None:
                return None
            ops[node] = op
            waiting += [root.node for root in {value.root for value in op.operands} if root.node and is_wide(root)]
            if op.role is Role.BY_ROW and is_wide(node.result):
                waiting += [reader for reader, _ in builder.reads(node.result)]
        waiting = waiting or [*_between(builder.span(ops), ops)]
    for node, op in ops.items():
        for value in (each for each in node.operands if each.root.node in ops):
            is_by_row = ops[value.root.node].role is Role.BY_ROW  # type: ignore[index]
            if not is_by_row or value not in op.operands or not _keeps_to_its_rows(op.operands[value][0]):
                return None
    span = builder.span(ops)
    if any(map(facts.has_effect, span)):
        return None
    return Chain(rows, {node: ops[node] for node in span if node in ops})


def _between(span: list[Node], ops: Collection[Node]) -> set[Node]:
    """The other ops on a way from one of these to another, as an adapter's narrow ones are."""
    later: set[Node | None] = set(ops)
    for node in span:
        if any(value.node in later for value in node.operands):
            later.add(node)
    return {node for node in graph.producers(ops, through=later.__contains__) if node not in ops and not node.is_view}
