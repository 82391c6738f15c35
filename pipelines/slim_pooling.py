"""slim-pooling: lets max pooling's backward do with less of forward.

    %y, %i = max_pool2d_with_indices %x             %short = torch.aten._to_copy %i : si16
    max_pool2d_with_indices_backward %g, %x, %i ->  max_pool2d_with_indices_backward %g, (empty), (_to_copy %short)

Backward takes only a layout from the input, and a position in an image needs far fewer than 64 bits.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fusecut.dialects import expr
from fusecut.dialects.graph import Module, Node, Value
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        before: dict[Node, list[Node]] = {}
        after: dict[Node, list[Node]] = {}
        for node in function.nodes:
            if node.target == aten.max_pool2d_with_indices_backward.default and node.is_backward:
                image, indices = node.args[1].layout, node.args[-1]
                pooling = indices.root.node
                if image.opaque is not None or pooling is None or pooling.is_backward or indices.root is not indices:
                    continue
                args = [list(image.sizes), list(image.strides), image.dtype, None, torch.device(image.device), None]
                before[node] = [node.derive(aten.empty_strided.default, args, image.at(0))]
                node.args[1] = before[node][0].result
                if expr.at_most(image.sizes[-2] * image.sizes[-1], torch.iinfo(torch.int16).max):
                    after.setdefault(pooling, []).append(short := _cast(pooling, indices, torch.int16))
                    before[node].append(_cast(node, short.result, torch.int64))
                    node.args[-1] = before[node][-1].result
        function.nodes = [new for node in function.nodes for new in (*before.get(node, ()), node, *after.get(node, ()))]


def _cast(beside: Node, value: Value, dtype: torch.dtype) -> Node:
    args = [value, dtype, None, None, None, False, None]
    return beside.derive(aten._to_copy.default, args, replace(value.layout, dtype=dtype))
