"""exclude-views: dissolves the groups that are not worth a kernel.

    %t = "fusecut.group"(%x) ({
    ^bb0(%in): %0 = torch.aten.t %in            ->      %t = torch.aten.t %x
               "fusecut.yield"(%0) })

A group of views launches nothing, and its results share their operand's storage, as in eager. A group with one op
goes back to PyTorch where PyTorch's kernel is as fast as ours.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, overloads, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.options import Options

aten = torch.ops.aten
# PyTorch computes these to float32's last bit, and in half precision is then bound by arithmetic, not by memory.
_SLOW_IN_HALVES = frozenset(overloads("gelu.default gelu_backward.default silu.default silu_backward.default"))


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        with Builder(function) as builder:
            for node in builder:
                if (
                    node.target == graph.GROUP
                    and node.body
                    and not _is_worth_a_kernel(builder, node, options, module.tuning)
                ):
                    _dissolve(builder, node, node.body)


def _is_worth_a_kernel(builder: Builder, group: Node, options: Options, tuning: Tuning) -> bool:
    assert group.body is not None
    ops = [op for op in group.body.nodes if not op.is_view]
    if len(ops) != 1 or group.root:
        return bool(ops)
    is_wanted = options.fuse_single_ops or _beats_pytorch(ops[0], tuning)
    return is_wanted or (options.cuda_graphs and _spares_a_copy(builder, group, tuning))


def _spares_a_copy(builder: Builder, group: Node, tuning: Tuning) -> bool:
    """A CUDA graph copies each tangent and result, unless it is large and only our kernels touch it."""
    ends = [operand.root for operand in group.operands if signature.role(operand.root) == signature.TANGENT]
    ends += [result for result in group.results if result in signature.results(builder.function).outputs]
    is_alone = len(builder.function.nodes) == 1
    return not is_alone and any(
        value.layout and value.layout.is_cuda and value.nbytes >= tuning.min_redirected_bytes for value in ends
    )


def _dissolve(builder: Builder, group: Node, body: Graph) -> None:
    outside = dict(zip(body.args, group.args))
    for op in body.nodes:
        copy = builder.insert(op.copy(outside), group)
        if not op.is_view:
            copy.attrs[attr.REASON] = facts.NOTHING_TO_FUSE
    for result, new in zip(group.results, remap(body.outputs, outside)):
        builder.replace(result, new)
    builder.erase(group)


def _beats_pytorch(op: Node, tuning: Tuning) -> bool:
    if op.target in (graph.DRAW, graph.PACK_BITS, graph.UNPACK_BITS, *facts.POOLING):
        return True
    result, kind = op.result.layout, facts.kind_of(op)
    layouts = [value.layout for value in facts.operands_read(op) if value.layout]
    if max(expr.example(each.numel) for each in (result, *layouts)) < tuning.min_single_op_elements:
        return False
    if not result.is_cuda:  # PyTorch's loops are as good as ours, unless they transpose
        return kind is Kind.POINTWISE and any(_transposes(layout, result) for layout in layouts)
    if op.target in _SLOW_IN_HALVES and result.dtype in HALVES:
        return True
    if kind is Kind.POINTWISE or op.overload == aten.copy_.default:
        # PyTorch vectorizes only where all operands are laid out alike.
        written = op.window if op.target == graph.UPDATE else result
        return any(layout.rank and layout.strides != written.strides for layout in layouts)
    return True


def _transposes(operand: Layout, result: Layout) -> bool:
    inner = [dim for dim in result.order if result.sizes[dim] != 1][-1:]
    return operand.sizes == result.sizes and any(expr.example(operand.strides[dim]) > 1 for dim in inner)
