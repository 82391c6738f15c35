"""Attention as two differentiable halves, with the score function between them. AOTAutograd traces these."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusecut.dialects.attention import ops
from fusecut.dialects.attention.either import EITHER, Call
from fusecut.frontend.graphs.dynamo_graph import hint

_SEEDS = 1 << 62


class Settings(NamedTuple):
    # The heads for which the gradients of keys and values are made, to be summed later if those have fewer.
    gradient_heads: int
    # Whether a row without keys gives zeros, and not NaN.
    zero_empty: bool
    heads_inside: bool


def has_heads_inside(tensor: Tensor) -> bool:
    return hint(tensor.stride(1)) < hint(tensor.stride(2))


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.shape[1] == like.shape[1]:
        return gradient
    if has_heads_inside(like):
        return gradient.transpose(1, 2).unflatten(2, (like.shape[1], -1)).sum(3).transpose(1, 2)
    return gradient.unflatten(1, (like.shape[1], -1)).sum(2)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, settings: Settings) -> Tensor:
        ctx.save_for_backward(query, key)
        ctx.heads = settings.gradient_heads
        return ops.SCORES(query, key)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key = ctx.saved_tensors
        of_key = _summed(ops.KEY_GRADIENT(gradient, query, ctx.heads, has_heads_inside(key)), key)
        return ops.QUERY_GRADIENT(gradient, key, has_heads_inside(query)), of_key, None


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, value: Tensor, dropout: float, settings: Settings) -> tuple[Tensor, ...]:
        seed = torch.randint(_SEEDS, [1], device=value.device) if dropout else None
        output, statistics = ops.ATTEND(scores, value, seed, dropout, settings.zero_empty, settings.heads_inside)
        ctx.save_for_backward(scores, value, output, statistics, seed)
        ctx.heads, ctx.dropout = settings.gradient_heads, dropout
        ctx.set_materialize_grads(False)
        peak = statistics[0].clone()
        ctx.mark_non_differentiable(peak)
        return output, peak + statistics[1] / ops.LOG2_E, peak

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_log_sum_exp: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        scores, value, output, (peak, log_sum), seed = ctx.saved_tensors
        grad = torch.zeros_like(output) if grad is None else grad
        delta = (grad.float() * output.float()).sum(-1)
        is_empty = log_sum == -math.inf
        shift, log_scale = peak.masked_fill(is_empty, 0), (-log_sum).masked_fill(is_empty, -math.inf)
        planes = {ops.EXPONENT: log_scale - shift * ops.LOG2_E, ops.SHIFT: shift, ops.LOG_SCALE: log_scale}
        planes[ops.DELTA] = delta if of_log_sum_exp is None else delta - of_log_sum_exp
        rows = torch.stack([planes[number] for number in sorted(planes)]).contiguous()
        of_value = ops.VALUE_GRADIENT(grad, scores, rows, seed, ctx.dropout, ctx.heads, has_heads_inside(value))
        return ops.SCORE_GRADIENT(grad, scores, value, rows, seed, ctx.dropout), _summed(of_value, value), None, None


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operand: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        ctx.call = call
        return operand.view_as(operand), operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, of_library: Tensor, of_generated: Tensor) -> tuple[Tensor | None, ...]:
        return EITHER(of_library, of_generated, *ctx.call), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Tensor, generated: Tensor, call: Call) -> Tensor:
        return EITHER(library, generated, *call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, grad, None


def both_ways(
    repeats: int, masking: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any
) -> Tensor:
    """The library's call and `in_steps`, for `choose-attention`. The first gets each key's head `repeats` times."""
    operands, (dropout, is_causal, scale, *_) = (query, key, value, mask), rest
    is_trained = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    sizes = [*query.shape[:3], key.shape[2], max(int(query.shape[3]), int(value.shape[3]))]
    call = Call(sizes, masking, is_trained)
    theirs, ours = zip(*(_Fork.apply(x, call) if x is not None and x.requires_grad else (x, x) for x in operands))
    shared = [x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2) if repeats > 1 else x for x in theirs[1:3]]
    is_grouped = bool(shared[0].shape[1] != query.shape[1])
    with torch.autocast(query.device.type, enabled=False):
        library = F.scaled_dot_product_attention(
            theirs[0], *shared, theirs[3], dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )
    return _Join.apply(library, in_steps(*ours, *rest), call)


def scores_of(query: Tensor, key: Tensor, *settings: Any) -> Tensor:
    return _Scores.apply(query, key, Settings(*settings))


def attend(scores: Tensor, value: Tensor, dropout: float, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and highest score."""
    return _Attend.apply(scores.float(), value, float(dropout), Settings(*settings))


def in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    dropped: float,
    *settings: Any,
) -> Tensor:
    """A call of the library."""
    scale = query.shape[3] ** -0.5 if scale is None else scale
    scores = _masked_scores(scores_of(query, key, *settings), mask, is_causal, scale, dropped)
    return attend(scores, value, dropout, *settings)[0]


def _masked_scores(scores: Tensor, mask: Tensor | None, is_causal: bool, scale: float, dropped: float) -> Tensor:
    """As `scaled_dot_product_attention` scales and masks them. `dropped` is what a boolean mask adds to a score."""
    scores = scores * float(scale)
    if is_causal:
        queries, keys = (torch.arange(length, device=scores.device) for length in scores.shape[2:])
        mask, dropped = queries[:, None] >= keys, -math.inf
    if mask is None:
        return scores
    if mask.dtype != torch.bool:
        return scores + mask
    return scores.masked_fill(~mask, dropped) if dropped == -math.inf else torch.where(mask, scores, scores + dropped)


def with_bias(scores: Tensor, bias: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The rest of `baddbmm`, which does not read its bias if `beta` is 0."""
    scaled = scores * alpha
    if beta == 0 and not bias.requires_grad:
        return scaled
    bias = bias.to(scores.dtype)
    return scaled + (bias.masked_fill(bias.new_ones((), dtype=torch.bool), 0) if beta == 0 else bias * beta)


def with_sink(output: Tensor, log_sum_exp: Tensor, sink: Tensor) -> Tensor:
    """The result where one more score in each row takes its share of the weights."""
    share = (log_sum_exp - sink.float().reshape(log_sum_exp.shape)).sigmoid()
    return (output * share[..., None]).to(output.dtype)
