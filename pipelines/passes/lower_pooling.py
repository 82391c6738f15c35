"""lower-pooling: turns max and average pooling over small windows into ops that fuse.

    %y, %i = max_pool2d_with_indices %x                 %y = fusecut.max_pool %x
                                                  ->    %p = fusecut.max_pool_position %x : ui8
    max_pool2d_with_indices_backward %g, %x, %i         fusecut.max_pool_gradient %g, %p

Backward then needs one byte for each window, and not the input. Pooling whose indices the program reads stays as it is.
Average pooling and its gradient become one op each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.scalar import pooling
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_AVERAGES = {aten.avg_pool2d.default: graph.AVERAGE_POOL, aten.avg_pool2d_backward.default: graph.AVERAGE_POOL_GRADIENT}


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        pools = [node for node in function.nodes if node.target in (aten.max_pool2d_with_indices.default, *_AVERAGES)]
        if not pools:
            continue
        with Builder(function) as builder:
            for pool in (each for each in pools if _is_small(each, module.tuning.max_pooled_reads)):
                if pool.target in _AVERAGES:
                    lowered = _lowered_average(pool)
                else:
                    lowered = _lowered(function, pool, list(builder.users[pool.results[1]]))
                if any(facts.why_not_fusable(node) for nodes in lowered.values() for node in nodes):
                    continue
                for old, new in lowered.items():
                    for node in new:
                        builder.insert(node, old)
                    builder.replace(old.result, new[0].result)
            builder.remove_dead()


def _pair(setting: Sequence[Any]) -> list[Any]:
    return [setting[0], setting[-1]]


def _settings(node: Node) -> list[Any]:
    size = node.arg("kernel_size")
    pairs = size, node.arg("stride") or size, node.arg("padding"), node.arg("dilation", [1])
    return [*map(_pair, pairs), node.arg("ceil_mode")]


def _is_gradient_of(pool: Node, node: Node) -> bool:
    if node.target != aten.max_pool2d_with_indices_backward.default or _settings(node) != _settings(pool):
        return False
    return node.result.layout.sizes == pool.args[0].layout.sizes


def _lowered(function: Graph, pool: Node, gradients: list[Node]) -> dict[Node, list[Node]]:
    """Each op and the ones that replace it, of which the first gives its result."""
    image, indices, settings = pool.args[0], pool.results[1], _settings(pool)
    if indices in function.returned() or not all(_is_gradient_of(pool, node) for node in gradients):
        return {}

    def derived(node: Node, target: str, operands: list[Value], **changes: Any) -> Node:
        return node.derive(target, [*operands, *settings], replace(node.result.layout, **changes))

    positions = derived(pool, graph.MAX_POOL_POSITION, [image], dtype=torch.uint8)
    lowered = {pool: [derived(pool, graph.MAX_POOL, [image]), positions]}
    lowered |= {node: [derived(node, graph.MAX_POOL_GRADIENT, [node.args[0], positions.result])] for node in gradients}
    return lowered


def _lowered_average(pool: Node) -> dict[Node, list[Node]]:
    source, settings, divisor = pool.args[0], _settings(pool), pool.arg("divisor_override")
    if divisor == 0 or not isinstance(divisor, int | None):
        return {}
    args = [source, pool.arg("count_include_pad"), divisor or 0, *settings]
    return {pool: [pool.derive(_AVERAGES[pool.target], args, pool.result.layout)]}


def _is_small(pool: Node, most_reads: int) -> bool:
    image, settings = pool.args[0], _settings(pool)
    if not image.layout.dtype.is_floating_point or not all(isinstance(n, int) for n in graph.leaves(settings)):
        return False
    windows = [pooling.Window(*each) for each in zip(*settings[:-1])]
    return max(math.prod(w.size for w in windows), math.prod(w.overlap for w in windows)) <= most_reads
