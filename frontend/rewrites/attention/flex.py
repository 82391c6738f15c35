"""`flex_attention`'s two functions of one score, as one function of all of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.graphs.dynamo_graph import same
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.torch_api import patches

_QUERY, _KEY = 2, 3


def flexible_scores(score_mod: fx.GraphModule, mask_mod: fx.GraphModule, count: int) -> Callable[..., Tensor]:
    """The first `count` captured tensors are those of `score_mod`."""
    effects, found = Effects(score_mod.graph), score_mod.graph.find_nodes(op="call_function", target=operator.getitem)
    look_ups = [node for node in found if not effects.is_written(node)]  # a view will stand in for each copy

    def modified_scores(scores: Tensor, scale: float, *captured: Any) -> Tensor:
        index = [torch.arange(size, device=scores.device) for size in scores.shape]
        with torch.autocast(scores.device.type, enabled=False):
            kept = patches.for_each_score(mask_mod, (), index, captured[count:])
            mod, biases = _with_biases_as_arguments(score_mod, look_ups, captured[:count], scores.shape)
            scores = patches.for_each_score(mod, (*biases, scores * float(scale)), index, captured[:count])
            return torch.where(kept, scores.float(), -math.inf)

    return modified_scores


def _with_biases_as_arguments(
    score_mod: fx.GraphModule, look_ups: Sequence[fx.Node], captured: Sequence[Any], sizes: Sequence[Any]
) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """A learned `bias[h, q, k]` becomes a leading argument, so that its gradient is a sum and not a scatter."""
    _, *arguments = score_mod.graph.find_nodes(op="placeholder")
    positions, tables = arguments[:4], dict(zip(arguments[4:], captured))
    biases: dict[fx.Node, Tensor] = {}
    for node in look_ups:
        table, indices = tables.get(node.args[0]), node.args[1]
        if not isinstance(table, Tensor) or not table.requires_grad or not isinstance(indices, tuple):
            continue
        dims = [positions.index(index) for index in indices if index in positions]
        is_bias = len(set(dims)) == len(indices) and {_QUERY, _KEY} <= set(dims)
        if is_bias and same(tuple(table.shape), [sizes[dim] for dim in dims]):
            ordered = table.permute(sorted(range(len(dims)), key=dims.__getitem__))
            biases[node] = ordered[tuple(slice(None) if dim in dims else None for dim in range(4))].expand(sizes)

    def mod(*args: Any) -> Tensor:
        known: dict[fx.Node, Any] = dict(zip(biases, args))
        return fx.Interpreter(score_mod).run(*args[len(biases) :], initial_env=known)

    return (mod if biases else score_mod), list(biases.values())
