"""The backend that takes whatever is left: PyTorch's own kernels, and the vendor libraries behind them."""

from __future__ import annotations

import math

import torch

from fusecut.codegen.backends.base import Backend, processor_of
from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.target import Target

aten = torch.ops.aten
_WAITING_TAGS = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])


def _sizes(value: Value) -> list[int]:
    return [expr.example(size) for size in value.layout.sizes]


class AtenBackend(Backend):
    def claims(self, node: Node) -> bool:
        return True

    def busy_seconds(self, node: Node, target: Target) -> float:
        op, processor = library.about(node.target), processor_of(node, target)
        if op.family is Family.MATMUL:
            work = 2.0 * math.prod(_sizes(node.result)) * _sizes(node.operands[-1])[-2]
        elif op.family is Family.SCALED_MATMUL:  # float8 has twice the rate
            return math.prod(_sizes(node.result)) * _sizes(node.args[0])[-1] / processor.matrix_rate
        elif op.family is Family.CONVOLUTION and not op.is_gradient:
            work = 2.0 * math.prod(_sizes(node.args[0] if node.arg("transposed") else node.result))
            work *= math.prod(_sizes(node.args[1])[1:])
        elif op.family is Family.ATTENTION:
            work = (
                4.0 * math.prod(_sizes(node.arg("query"))) * _sizes(node.arg("key"))[-2] / target.tuning.attention_rate
            )
            work /= 2 if node.arg("is_causal") else 1
        else:
            return 0
        misses_tensor_cores = processor.has_tensor_cores and node.result.layout.dtype.itemsize > 2
        return work / processor.matrix_rate / (target.tuning.full_precision_rate if misses_tensor_cores else 1)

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
