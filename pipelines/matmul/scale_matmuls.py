"""scale-matmuls: moves a constant factor from a matmul's large operand or result to a small one.

    %z = fusecut.matmul %t, %b : [4096, 8192]       %c = torch.aten.mul %b, 2.0 : [16, 8192]
    %y = torch.aten.mul %z, 2.0             ->      %y = fusecut.matmul %t, %c

An adapter's scale would otherwise cost a copy of its gradient, and keep its matmul from being added to another. The
rounding moves with the factor, and a power of two changes nothing. In float16 an overflow would move too, so only
bfloat16 is taken.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.matmul import sums
from fusecut.pipelines.matmul.common import Matmul, Matrix, MatrixBuilder, comes_from_a_kernel
from fusecut.pipelines.options import Options

aten = torch.ops.aten
# Factors beyond this, or below its reciprocal, could take a matrix out of its range.
MAX_FACTOR = 2.0**16


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with MatrixBuilder(function, module.target) as builder:
            for node in builder:
                if _is_scaling(node) and not _move_before_matmul(builder, node):
                    _move_past_matmuls(builder, node)


def _is_scaling(node: Node) -> bool:
    if node.target not in (aten.mul.Tensor, aten.mul.Scalar) or type(node.args[1]) not in (int, float):
        return False
    source, result = getattr(node.args[0], "layout", None), node.result.layout
    if source is None or result.dtype != torch.bfloat16 or result.opaque is not None or attr.TANGENTS in node.attrs:
        return False
    return source.addresses_like(result) and 1 / MAX_FACTOR <= abs(node.args[1]) <= MAX_FACTOR


def _taker(builder: MatrixBuilder, choices: Sequence[Value], scaling: Node) -> Value | None:
    """A small matrix, if possible one that a kernel makes anyway."""
    most = expr.example(scaling.result.layout.numel) / builder.target.tuning.min_scaled_ratio
    small = [value for value in choices if expr.example(value.layout.numel) <= most]
    return min(small, key=lambda v: (not comes_from_a_kernel(Matrix.of(v)), expr.example(v.layout.numel)), default=None)


def _is_alike(node: Node, other: Node) -> bool:
    return all(node.attrs.get(name) == other.attrs.get(name) for name in attr.INHERITED)


def _scale_operand(builder: MatrixBuilder, matmul: Node, position: int, factor: float) -> None:
    matrix = Matrix.of(matmul.args[position])
    rows, like = matrix.by_rows, matrix.root.layout
    layout = Layout.contiguous(rows.sizes, like.dtype, like.device)
    scaled = Matrix.of(builder.add(matmul, aten.mul.Tensor, [builder.view(matmul, rows), factor], layout))
    args = list(matmul.args)
    args[position] = builder.view(matmul, scaled if rows is matrix else scaled.transposed)
    builder.rewrite(matmul, args)


def _move_before_matmul(builder: MatrixBuilder, scaling: Node) -> bool:
    source, factor = scaling.args
    found = sums.matmul_behind(builder, source)
    if not found or found[0].bias or not _is_alike(node := found[0].node, scaling):
        return False
    if source.root is not node.result or source.layout.numel != node.result.layout.numel:
        return False
    if any(reader is None for reader, _ in builder.reads(scaling.result)):
        return False
    if (operand := _taker(builder, node.operands, scaling)) is None:
        return False
    _scale_operand(builder, node, node.args.index(operand), factor)
    builder.substitute(scaling.result, source)
    return True


def _move_past_matmuls(builder: MatrixBuilder, scaling: Node) -> None:
    source, factor = scaling.args
    moves: list[tuple[Node, Value]] = []
    if not scaling.is_backward and source.root.node is None:  # the copy may be what keeps an input's old values
        return
    for reader, _ in builder.reads(scaling.result):
        if reader is None or not (matmul := Matmul.of(reader, builder.target)) or matmul.bias:
            return
        others = [operand for operand in reader.operands if operand.root is not scaling.result]
        if (
            not others
            or not _is_alike(reader, scaling)
            or not (to := _taker(builder, [*others, reader.result], scaling))
        ):
            return
        moves.append((reader, to))
    for reader, to in moves:
        if to is reader.result:
            plain = builder.add(reader, graph.MATMUL, reader.args, to.layout)
            builder.substitute(to, builder.add(reader, aten.mul.Tensor, [plain, factor], to.layout))
        else:
            _scale_operand(builder, reader, reader.args.index(to), factor)
    builder.substitute(scaling.result, source)
