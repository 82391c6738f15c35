"""The backend that takes whatever is left: PyTorch's own kernels, and the vendor libraries behind them."""

from __future__ import annotations

import math

import torch

from fusecut.codegen.backends.attention.schedule import CORES
from fusecut.codegen.backends.base import Backend
from fusecut.dialects import depthwise, matmul
from fusecut.dialects.attention.either import Call
from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target

aten = torch.ops.aten
_WAITING_TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])


def _sizes(value: Value) -> list[int]:
    return [expr.example(size) for size in value.layout.sizes]


class AtenBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target not in (*graph.WITH_BODIES, graph.CALL, *graph.CALLEES)

    def seconds(self, node: Node, target: Target) -> float:
        family = library.about(node.target).family
        if node.target in (depthwise.CONVOLVE, depthwise.CORRELATE):  # their definitions unfold the image
            return math.inf
        if node.target == graph.MATMUL:
            return matmul.Work.of(node.result, node.args[0], node.args[2]).seconds(target)
        if family in (Family.MATMUL, Family.SCALED_MATMUL):
            return matmul.Work.of(node.result, node.arg("mat1") or node.arg("batch1") or node.args[0]).seconds(target)
        return super().seconds(node, target)

    def busy_seconds(self, node: Node, target: Target) -> float:
        op = library.about(node.target)
        if op.family is Family.CONVOLUTION and not op.is_gradient:
            work = 2.0 * math.prod(_sizes(node.args[0] if node.arg("transposed") else node.result))
            work *= math.prod(_sizes(node.args[1])[1:])
        elif node.target == graph.GROUPED_MATMUL:
            work = 2.0 * math.prod(_sizes(node.args[0])) * _sizes(node.args[1])[-1] / target.tuning.grouped_matmul_rate
        elif op.family is Family.ATTENTION:
            work = 4.0 * math.prod(_sizes(node.arg("query"))) * _sizes(node.arg("key"))[-2]
            work /= target.tuning.attention_rate * (2 if node.arg("is_causal") else 1)
        else:
            return 0
        return work / matmul.matrix_rate(target, node.result.layout.device, node.result.layout.dtype.itemsize)

    def attention_seconds(self, call: Call, like: Layout, target: Target) -> float:
        """It skips no tile under a mask. cuDNN, which Hopper's calls go to, takes no learned bias."""
        tuning, has_cudnn = target.tuning, CORES[target.processor(like.device).matrix_instruction].rivals_the_library
        plans = has_cudnn and not call.has_fixed_lengths and call.masking != "bias"
        slowdown = tuning.masked_library_slowdown if call.masking in ("mask", "bias") else 1
        return call.plain_seconds(like, target) * slowdown + plans * tuning.attention_plan_seconds

    def workspace(self, node: Node, target: Target) -> int:
        tile = library.about(node.target).accumulator_tile
        if not tile or not node.result.layout.is_cuda:
            return 0
        *heads, rows, columns = _sizes(node.arg("query"))
        return 4 * math.prod(heads) * math.ceil(rows / tile) * math.ceil(columns / tile) * tile**2

    def can_capture(self, node: Node) -> bool:
        if node.target in (graph.OFFLOAD, graph.FETCH):
            return False
        if node.overload in (aten.index.Tensor, aten.index_put_.default):  # a mask is counted on the host
            return not any(index and index.layout.dtype in (torch.bool, torch.uint8) for index in node.args[1])
        return _WAITING_TAGS.isdisjoint(getattr(node.overload, "tags", ())) and not library.about(node.overload).waits
