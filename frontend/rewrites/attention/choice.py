"""Which attention can be generated, and for which of the library's calls it is worth reading the mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.codegen.backends.attention import schedule
from fusecut.dialects.attention.ops import TILE
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.target import Target
from fusecut.frontend.graphs.dynamo_graph import example, hint, same
from fusecut.frontend.rewrites.attention.masks import Dependence, dependence, recipe
from fusecut.frontend.rewrites.attention.matching import Match
from fusecut.frontend.rewrites.context import Context


def why_not_tiled(result: Tensor, query: Sequence[Any], value: Sequence[Any], target: Target) -> str | None:
    """Takes the shapes of the queries and the values."""
    processor, sizes = target.processor(str(result.device)), (hint(query[-1]), hint(value[-1]))
    if not schedule.can_run(*sizes, result.dtype, processor):
        return f"there is no tensor-core kernel for {result.dtype} and heads of size {sizes[0]} and {sizes[1]}"
    # A length that varies gets the kernels, however short the first one is.
    least = target.tuning.min_tiled_queries
    if (isinstance(query[-2], int) and query[-2] < least) or hint(value[-2]) < 2 or not all(map(hint, query)):
        return f"it has fewer than {least} queries, or one key"
    return None


def can_run_in_blocks(result: Tensor, query: Sequence[Any], value: Sequence[Any]) -> bool:
    has_kernels = result.dtype in (*HALVES, torch.float32) and result.device.type in ("cpu", "cuda")
    return has_kernels and min(hint(query[-2]), hint(value[-2])) > 1 and all(map(hint, (*query, *value)))


def gains_from_blocks(result: Tensor, query: Sequence[Any], value: Sequence[Any], target: Target) -> bool:
    """Blocks multiply in float32, which on a GPU is far slower than the library's half precision."""
    if not can_run_in_blocks(result, query, value):
        return False
    if not target.has_generator:  # an exported module has no library, and meets any size that varies
        return not isinstance(query[-2], int) or query[-2] > TILE
    is_large = math.prod(map(hint, (*query[:-1], value[-2]))) >= target.tuning.min_blocked_scores
    return is_large and not (result.is_cuda and result.dtype in HALVES)


def has_dense_bias(match: Match) -> bool:
    """Such a bias leaves no tile empty, and the library reads it faster."""
    mask = example(match.applied)
    if mask is None or not mask.is_floating_point():
        return False
    return mask.requires_grad or (mask.dim() > 2 and not same(mask.shape[-3], 1) and not same(mask.stride(-3), 0))


def is_worth_reading(match: Match, context: Context, count: int) -> bool:
    """Whether the library might win one of a graph's `count` attentions, if its mask turns out causal or all true."""
    result, query, value = example(match.result), example(match.query).shape, example(match.value).shape
    cores = schedule.CORES.get(context.target.processor(str(result.device)).matrix_instruction)
    if not cores or not cores.rivals_the_library or why_not_tiled(result, query, value, context.target):
        return True
    if has_dense_bias(match) or not same(query[0], value[0]) or match.mask_to_read is None:
        return True
    if not all(isinstance(length, int) for length in match.lengths):
        return False
    # A mask that is made from data is seldom causal, and reading it would wait for the device before each call.
    if dependence(recipe(match.mask_to_read.node)) is not Dependence.DATA:
        return True
    is_large = count * math.prod(map(hint, (*query[:-1], value[-2]))) >= context.tuning.min_scores_for_a_wait
    return is_large and not schedule.is_light(max(hint(query[-1]), hint(value[-1])), cores, context.tuning)
