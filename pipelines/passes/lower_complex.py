"""lower-complex: writes a product of complex numbers that is read as real ones in real arithmetic, which fuses.

    %z = torch.aten.mul (view_as_complex %x), %f        %re = %x[0] * %f[0] - %x[1] * %f[1]
    %y = torch.aten.view_as_real %z               ->    %im = %x[0] * %f[1] + %x[1] * %f[0]
                                                        %y = torch.aten.cat [%re, %im], -1

This is a rotary embedding as Llama's and many diffusion models' own code spells it, and its gradient.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if any(node.target == aten.view_as_real.default for node in function.nodes):
            with Builder(function) as builder:
                for node in builder:
                    if node.target == aten.view_as_real.default and _is_a_product(builder, node):
                        _lower(builder, node)


def _is_a_product(builder: Builder, node: Node) -> bool:
    product, result = node.args[0], node.result.layout
    if not product.node or product.node.target != aten.mul.Tensor or builder.reads(product) != [(node, product)]:
        return False
    layouts = [getattr(arg, "layout", None) for arg in (*product.node.args, product)]
    if not all(each and (each.dtype, each.device) == (product.layout.dtype, result.device) for each in layouts):
        return False
    is_plain = all(each and each.opaque is None and each.numel != 0 for each in layouts)
    return is_plain and result.is_dense and result.dtype in (torch.float32, torch.float64)


def _as_pairs(builder: Builder, before: Node, number: Value) -> tuple[Value, bool]:
    """A real tensor with a last dimension of two, and whether `number` is the conjugate of that."""
    made, layout = number.node, number.layout
    if made and made.target == aten.view_as_complex.default:
        return made.args[0], False
    inner = made.args[0].node if made and made.target == aten.clone.default else None
    if inner and inner.target == aten._conj.default and inner.args[0].layout.opaque is None:
        pairs, is_conjugate = _as_pairs(builder, before, inner.args[0])
        return pairs, not is_conjugate
    strides = (*(2 * stride for stride in layout.strides), 1)
    real = Layout((*layout.sizes, 2), strides, layout.dtype.to_real(), layout.device)
    return builder.add(before, aten.view_as_real.default, [number], real, **{attr.ALIASES: (0,)}), False


def _lower(builder: Builder, node: Node) -> None:
    product, whole = node.args[0].node, node.result.layout
    half = Layout.contiguous((*whole.sizes[:-1], 1), whole.dtype, whole.device)

    def parts(number: Value) -> list[Value]:
        pairs, is_conjugate = _as_pairs(builder, product, number)
        one = replace(pairs.layout, sizes=(*pairs.layout.sizes[:-1], 1))
        real, imaginary = (builder.add(product, graph.VIEW, [pairs], one.at(offset)) for offset in (0, 1))
        dense = Layout.contiguous(one.sizes, one.dtype, one.device)
        return [real, builder.add(product, aten.neg.default, [imaginary], dense) if is_conjugate else imaginary]

    def combined(op: object, *pairs: tuple[Value, Value]) -> Value:
        return builder.add(
            product, op, [*(builder.add(product, aten.mul.Tensor, pair, half) for pair in pairs), 1], half
        )

    (a, b), (c, d) = map(parts, product.args)
    pieces = [combined(aten.sub.Tensor, (a, c), (b, d)), combined(aten.add.Tensor, (a, d), (b, c))]
    builder.replace(node.result, builder.add(product, aten.cat.default, [pieces, whole.rank - 1], whole))
    builder.erase_if_unused(node)
