"""choose-attention: keeps the library's form of each attention or the generated one, by what their backends offer.

    %l = torch.aten._scaled_dot_product_cudnn_attention %q, %k, %v
    %g = fusecut.attend (fusecut.scores %q, %k), %v         ->      the ops of %l, or those of %g
    %o = fusecut.either %l, %g, <call>

The other form goes with its random ops, as if it had never been traced.
"""

from __future__ import annotations

import torch

from fusecut.codegen.backends.aten import AtenBackend
from fusecut.codegen.backends.attention.backend import AttentionBackend
from fusecut.dialects.attention.either import EITHER, Call
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Module, Node, Value
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if choices := [node for node in function.nodes if node.target == EITHER]:
            with Builder(function) as builder:
                kept = [_keep(builder, node, _is_generated(node, module.target)) for node in choices]
                unchosen = graph.producers(choices) - graph.producers(each.node for each in kept if each.node)
                for node in (each for each in reversed(builder.nodes) if each in unchosen):
                    if not any(builder.users[each] or each in builder.returned for each in node.results):
                        builder.erase(node)


def _is_generated(node: Node, target: Target) -> bool:
    call, like = Call(*node.args[2:]), node.result.layout
    ours, library = (each.attention_seconds(call, like, target) for each in (AttentionBackend(), AtenBackend()))
    return ours < library


def _keep(builder: Builder, node: Node, is_generated: bool) -> Value:
    chosen = node.args[is_generated]
    if chosen.layout.at(0) != node.result.layout:
        chosen = builder.add(node, torch.ops.aten.clone.default, [chosen, None], node.result.layout)
    builder.replace(node.result, chosen)
    return chosen
