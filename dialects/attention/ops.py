"""The steps of attention and of its gradient, as PyTorch ops.

Ordinary ops between `scores` and `attend` scale, bias and mask the scores, so autograd derives their gradient. Each
step is defined here on whole matrices, and runs so unless `form-attention` puts it inside a kernel.

Tensors are [batch, heads, positions, size]. Keys and values may have fewer heads than queries. `heads_inside` asks for
a result whose heads lie inside its positions in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.dialects.attention import dropout
from fusecut.dialects.custom_ops import define

# The queries, and the keys, in a tile.
TILE = 64
# What the mask leaves of a tile.
EMPTY, PARTIAL, FULL = range(3)
LOG2_E = math.log2(math.e)
# The planes of `rows`: what backward knows of each query. A weight is `2 ** ((score - SHIFT) * LOG2_E + LOG_SCALE)`, or
# for a moderate score `2 ** (score * LOG2_E + EXPONENT)`. DELTA is the weighted mean of the weights' gradients.
EXPONENT, DELTA, SHIFT, LOG_SCALE = range(4)


def _empty(like: Tensor, heads: int, length: int, heads_inside: bool) -> Tensor:
    batch, size = like.shape[0], like.shape[3]
    strides = (size, heads * size) if heads_inside else (length * size, size)
    return like.new_empty_strided((batch, heads, length, size), (heads * length * size, *strides, 1))


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    if shared.shape[1] == heads:
        return shared.float()
    return shared.float().repeat_interleave(heads // shared.shape[1], 1)


def _over_keys(weights: Tensor, operand: Tensor, heads_inside: bool) -> Tensor:
    product = weights.to(operand.dtype).float() @ for_each_head(operand, weights.shape[1])
    return _empty(operand, weights.shape[1], weights.shape[2], heads_inside).copy_(product)


def _over_queries(weights: Tensor, operand: Tensor, heads: int, heads_inside: bool) -> Tensor:
    product = weights.to(operand.dtype).float().mT @ operand.float()
    return _empty(operand, heads, weights.shape[3], heads_inside).copy_(product.unflatten(1, (heads, -1)).sum(2))


def _dropped(values: Tensor, seed: Tensor | None, probability: float) -> Tensor:
    if seed is None:
        return values
    return torch.where(dropout.kept(seed, probability, values.shape), values * dropout.scale(probability), 0)


def _attend(
    scores: Tensor, value: Tensor, seed: Tensor | None, p: float, zero_empty: bool, heads_inside: bool
) -> tuple[Tensor, Tensor]:
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    weights /= total.masked_fill(total == 0, 1) if zero_empty else total
    output = _over_keys(_dropped(weights, seed, p), value, heads_inside)
    return output, torch.stack([peak[..., 0], total[..., 0].log2()]).contiguous()


def _weights(scores: Tensor, rows: Tensor) -> Tensor:
    return ((scores - rows[SHIFT, ..., None]) * LOG2_E + rows[LOG_SCALE, ..., None]).exp2()


def _score_gradient(grad: Tensor, scores: Tensor, value: Tensor, rows: Tensor, seed: Tensor | None, p: float) -> Tensor:
    of_weights = _dropped(grad.float() @ for_each_head(value, grad.shape[1]).mT, seed, p)
    return (_weights(scores, rows) * (of_weights - rows[DELTA, ..., None])).contiguous()


def _value_gradient(grad: Tensor, scores: Tensor, rows: Tensor, seed: Tensor | None, p: float, *layout: Any) -> Tensor:
    return _over_queries(_dropped(_weights(scores, rows), seed, p), grad, *layout)


def _tiles(scores: Tensor, marks: Sequence[int], peaks: Sequence[int]) -> tuple[Tensor, Tensor]:
    return scores.new_full(marks, PARTIAL, dtype=torch.uint8), scores.new_zeros(peaks)


def _seen(scores: Tensor, queries: Tensor, peaks: Sequence[int]) -> tuple[Tensor, Tensor]:
    return queries.new_ones(scores.shape[0], scores.shape[3]), scores.new_zeros(peaks)


def _unknown_scores(size: Sequence[int], device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=torch.float32, device=device)


# The product of each query with each key, in float32.
SCORES = define(
    "scores",
    "(Tensor query, Tensor key) -> Tensor",
    lambda query, key: (query.float() @ for_each_head(key, query.shape[1]).mT).contiguous(),
    lambda query, key: query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.float32),
)
# dropout(softmax(scores)) @ value, and two planes: each row's highest score, and log2 of its sum of
# `exp(score - highest)`. A row of minus infinities gives zeros with `zero_empty`, and otherwise NaN.
ATTEND = define(
    "attend",
    "(Tensor scores, Tensor value, Tensor? seed, float dropout, bool zero_empty, bool heads_inside)"
    " -> (Tensor, Tensor)",
    _attend,
    lambda scores, value, seed, p, zero_empty, heads_inside: (
        _empty(value, scores.shape[1], scores.shape[2], heads_inside),
        scores.new_empty((2, *scores.shape[:3])),
    ),
)
SCORE_GRADIENT = define(
    "score_gradient",
    "(Tensor grad, Tensor scores, Tensor value, Tensor rows, Tensor? seed, float dropout) -> Tensor",
    _score_gradient,
    lambda grad, scores, *rest: scores.new_empty(scores.shape),
)
QUERY_GRADIENT = define(
    "query_gradient",
    "(Tensor gradient, Tensor key, bool heads_inside) -> Tensor",
    _over_keys,
    lambda gradient, key, heads_inside: _empty(key, gradient.shape[1], gradient.shape[2], heads_inside),
)
# This and the next have `heads` heads, each the sum over its share of the queries' heads.
KEY_GRADIENT = define(
    "key_gradient",
    "(Tensor gradient, Tensor query, int heads, bool heads_inside) -> Tensor",
    _over_queries,
    lambda gradient, query, heads, heads_inside: _empty(query, heads, gradient.shape[3], heads_inside),
)
VALUE_GRADIENT = define(
    "value_gradient",
    "(Tensor grad, Tensor scores, Tensor rows, Tensor? seed, float dropout, int heads, bool heads_inside) -> Tensor",
    _value_gradient,
    lambda grad, scores, rows, seed, p, heads, heads_inside: _empty(grad, heads, scores.shape[3], heads_inside),
)
# A mark for each tile that holds whatever `unknown_scores` are, and scratch memory. PARTIAL is true of any tile.
TILES = define("tiles", "(Tensor scores, SymInt[] marks, SymInt[] peaks) -> (Tensor, Tensor)", _tiles, _tiles)
# For each key, whether one of the flagged queries may give it weight, and scratch memory. True is safe for any key.
SEEN = define("seen", "(Tensor scores, Tensor queries, SymInt[] peaks) -> (Tensor, Tensor)", _seen, _seen)
UNKNOWN_SCORES = define("unknown_scores", "(SymInt[] size, Device device) -> Tensor", _unknown_scores, _unknown_scores)

STEPS = (SCORES, ATTEND, SCORE_GRADIENT, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT, TILES, SEEN, UNKNOWN_SCORES)
# The arguments that a kernel takes in tiles, with any strides that keep their rows aligned.
MATRICES = ("query", "key", "value", "grad")
# Those that it takes whole, and not through views.
OPERANDS = (*MATRICES, "rows", "seed", "queries")
