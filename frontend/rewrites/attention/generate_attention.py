"""generate-attention: splits attention into steps that `form-attention` will make kernels of.

    sdpa(q, k, v, attn_mask=mask)       ->      attend((scores(q, k) * scale).masked_fill(~mask, -inf), v)

It takes `flex_attention`, attention that is written out, and the calls of the library. Where the library has a fused
kernel, the call stays beside the steps, and `choose-attention` keeps one of the two.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend

from fusecut.dialects.attention.ops import LOG2_E, TILE
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.target import Target
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import (
    bodies_of,
    called,
    emit,
    erase_unused,
    example,
    hint,
    is_plain,
    op_name,
    same,
    with_bodies,
)
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.rewrites.attention import choice, differentiable, flex, written_out
from fusecut.frontend.rewrites.attention.library_calls import chooses_kernels, laid_out_like, selected_kernel
from fusecut.frontend.rewrites.attention.matching import OTHER_NUMBERS, Match, is_library_call, library_call
from fusecut.frontend.rewrites.attention.repeated_heads import unrepeated
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.torch_api.patches import HOPS
from fusecut.frontend.torch_api.tensors import unset_fake_temporarily


def run(gm: fx.GraphModule, context: Context) -> None:
    modules = [module for module in with_bodies(gm) if any(map(_is_candidate, module.graph.nodes))]
    if not modules:
        return
    if chooses_kernels(node for module in with_bodies(gm) for node in module.graph.nodes):
        return
    nodes = (node for module in with_bodies(gm) for node in module.graph.nodes)
    by_policy = {body for node in nodes if "context_fn" in node.kwargs for body in bodies_of(node)}
    for module in modules:
        # A policy for selective checkpointing names the ops that the user wrote.
        if module not in by_policy and "_checkpoint_context_fn" not in module.meta:
            _Rewriter(module, context, context.target).run()


def _is_candidate(node: fx.Node) -> bool:
    return is_library_call(node) or op_name(node) == "softmax" or called(node) == "flex_attention"


class _Rewriter:
    def __init__(self, gm: fx.GraphModule, context: Context, target: Target) -> None:
        self.gm, self.context, self.target, self.effects = gm, context, target, Effects(gm.graph)
        self.replaced: dict[fx.Node, fx.Node] = {}
        self.unused: list[fx.Node] = []

    def run(self) -> None:
        for node in list(self.gm.graph.nodes):
            try:
                if is_library_call(node):
                    self.from_library(node)
                elif node.target is HOPS.flex_attention:
                    self.from_flex(node)
                elif op_name(node) in written_out.MATMULS:
                    self.from_written_out(node)
            except Refused as reason:
                if node.target is HOPS.flex_attention or self.might_gain(example(node)):
                    self.context.refuse(node, reason)
        for old, new in self.replaced.items():
            old.replace_all_uses_with(new)
        sources = {source_of(node.stack_trace) for node in self.replaced}
        self.context.refusals[:] = [
            each for each in self.context.refusals if each.rewrite != "attention" or each.source not in sources
        ]
        erase_unused([*self.replaced, *self.unused], also=[*self.replaced, *self.unused])

    def might_gain(self, result: Any) -> bool:
        """Elsewhere a near match is not worth a note."""
        return (
            is_plain(result)
            and result.dtype in HALVES
            and bool(self.target.processor(str(result.device)).matrix_instruction)
        )

    def check_dropout(self, dropout: Any) -> None:
        probability = hint(example(dropout))
        if not isinstance(probability, int | float) or not 0 <= probability < 1:
            raise Refused("its dropout drops everything")
        if probability and self.context.options.eager_random:
            raise Refused(OTHER_NUMBERS)

    def settings(self, query: fx.Node, key: fx.Node, value: fx.Node, zero_empty: bool, like: Tensor) -> tuple:
        """The kernels are specialized on the number and the size of heads."""
        heads, _, groups, _, _ = (
            int(example(node).shape[dim]) for node, dim in ((query, 1), (query, 3), (key, 1), (value, 1), (value, 3))
        )
        blocks = hint(example(key).shape[0]) * groups * math.ceil(hint(example(key).shape[2]) / TILE)
        processor = self.target.processor(str(like.device))
        fills = blocks >= self.target.tuning.blocks_to_fill * processor.multiprocessors
        return (
            groups if fills or not processor.has_thread_blocks else heads,
            zero_empty,
            differentiable.has_heads_inside(like),
        )

    def cast(self, at: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if example(node).dtype == dtype else emit(at, "to", node, dtype)

    def unrepeated(self, key: fx.Node, value: fx.Node, readers: Sequence[fx.Node]) -> tuple[fx.Node, fx.Node]:
        try:
            found = [unrepeated(node, reader, self.effects) for node, reader in zip((key, value), readers)]
        except Refused as reason:
            self.context.refuse(readers[1], reason)
            return key, value
        if found[0] and found[1] and same(example(found[0]).shape[1], example(found[1]).shape[1]):
            return found[0], found[1]
        return key, value

    def operands(self, at: fx.Node, dtype: torch.dtype, *given: fx.Node) -> list[fx.Node]:
        """Queries, keys and values for a call that takes them as the kernels do."""
        query, key, value = map(example, given)
        is_paired = same(key.shape[:3], value.shape[:3]) and hint(query.shape[1]) % hint(key.shape[1]) == 0
        if not is_paired or not (same(key.shape[0], query.shape[0]) or same(key.shape[0], 1)):
            raise Refused("its operands are broadcast")
        nodes = [self.cast(at, node, dtype) for node in (given[0], *self.unrepeated(given[1], given[2], (at, at)))]
        if not same(key.shape[0], query.shape[0]):
            nodes[1:] = (emit(at, "expand", node, emit(at, "size", given[0], 0), -1, -1, -1) for node in nodes[1:])
        return nodes

    def from_library(self, node: fx.Node) -> None:
        match, result = library_call(node), example(node)
        shapes = example(match.query).shape, example(match.value).shape
        is_tiled = not choice.why_not_tiled(result, *shapes, self.target)
        if not is_tiled and not choice.gains_from_blocks(result, *shapes, self.target):
            return
        stores_scores = selected_kernel(match, as_it_is=True) == SDPBackend.MATH
        if not is_tiled and not stores_scores:
            return
        self.check_dropout(match.dropout)
        applied, is_causal = match.applied, bool(example(match.is_causal))
        query, key, value = self.operands(node, result.dtype, match.query, match.key, match.value)
        if applied and example(applied).is_floating_point() and example(match.query).dtype != result.dtype:
            applied = self.cast(node, applied, result.dtype)
        scale = match.scale if match.scale is None or isinstance(match.scale, fx.Node) else float(match.scale)
        settings = self.settings(query, key, value, True, result)
        args = query, key, value, applied, match.dropout, is_causal, scale, _dropped_score(match), *settings
        if stores_scores:
            output = emit(node, differentiable.in_steps, *args)
        else:
            repeats = hint(example(match.key).shape[1]) // hint(example(key).shape[1])
            masking = (
                "bias" if choice.has_dense_bias(match) else "mask" if applied else "causal" if is_causal else "none"
            )
            output = emit(node, differentiable.both_ways, repeats, masking, *args)
        self.replaced[node] = laid_out_like(node, output, self.effects, is_saved_in_eager=True)

    def from_flex(self, node: fx.Node) -> None:
        *given, score_mod, block_mask, scale, _, for_scores, for_mask = node.args
        result = example(node)[0]
        is_ordinary = all(is_plain(example(each)) for each in given) and all(
            user.target is operator.getitem for user in node.users
        )
        if not is_ordinary or not choice.can_run_in_blocks(result, *(example(each).shape for each in given[::2])):
            raise Refused("it stores its scores, as it has one query or key, or tensors in float64 or of a subclass")
        query, key, value = self.operands(node, result.dtype, *given)
        settings = self.settings(query, key, value, True, result)
        of_scores, of_mask = (operator.attrgetter(each.target)(self.gm) for each in (score_mod, block_mask[-1]))
        modify = flex.flexible_scores(of_scores, of_mask, len(for_scores))
        scores = emit(node, differentiable.scores_of, query, key, *settings)
        scores = emit(node, modify, scores, scale, *for_scores, *for_mask)
        results = emit(node, differentiable.attend, scores, value, 0.0, *settings)
        for user in node.users:
            new = emit(user, operator.getitem, results, user.args[1])
            # The op gives its two statistics in base 2.
            self.replaced[user] = (
                emit(user, operator.mul, new, LOG2_E) if user.args[1] else laid_out_like(user, new, self.effects, True)
            )
        self.unused += [node, score_mod, block_mask[-1]]

    def from_written_out(self, node: fx.Node) -> None:
        if (found := written_out.find(node, self.effects)) is None:
            return
        first, second, result = found.first, found.second, example(node)
        shapes = first.shape(first.left, first.left_order), second.shape(second.right, second.right_order)
        reason = choice.why_not_tiled(result, shapes[0], shapes[1], self.target)
        if reason and not choice.gains_from_blocks(result, *shapes, self.target):
            raise Refused(reason)
        self.check_dropout(found.dropout)
        if example(first.node).dtype != result.dtype:
            raise Refused("its two matmuls differ in dtype")
        heads = int(found.heads)

        def matrix(at: fx.Node, operand: fx.Node, order: Sequence[int]) -> fx.Node:
            swapped = _swapped(operand)
            if swapped and list(order) == [0, 1, 3, 2] and self.effects.in_one_mode([operand, at]):
                return swapped
            operand = operand if list(order) == sorted(order) else emit(at, "permute", operand, order)
            return operand if len(order) == 4 else emit(at, "unflatten", operand, 0, (-1, heads))

        at, (*outer, summed, keys) = first.node, first.right_order
        query, key = matrix(at, first.left, first.left_order), matrix(at, first.right, [*outer, keys, summed])
        key, value = self.unrepeated(key, matrix(node, second.right, second.right_order), (at, node))
        query, key = (self.cast(at, each, result.dtype) for each in (query, key))
        settings = self.settings(query, key, value, found.sink is not None, example(query))
        scores = emit(at, "to", emit(at, differentiable.scores_of, query, key, *settings), result.dtype)
        scores = scores if example(at).dim() == 4 else emit(at, "flatten", scores, 0, 1)
        if op_name(at) == "baddbmm":
            scores = emit(at, differentiable.with_bias, scores, at.args[0], **at.kwargs)
        self.replaced[at] = scores

        scores = (
            found.scores if example(found.scores).dim() == 4 else emit(node, "unflatten", found.scores, 0, (-1, heads))
        )
        results = emit(
            node, differentiable.attend, scores, self.cast(node, value, result.dtype), found.dropout, *settings
        )
        output = emit(node, operator.getitem, results, 0)
        if found.sink:
            output = emit(node, differentiable.with_sink, output, emit(node, operator.getitem, results, 1), found.sink)
        output = output if result.dim() == 4 else emit(node, "flatten", output, 0, 1)
        self.replaced[node] = laid_out_like(node, emit(node, "permute", output, second.order), self.effects, False)
        self.unused += found.steps


def _swapped(node: fx.Node) -> fx.Node | None:
    """The tensor of four dimensions whose last two `node` transposes."""
    dims = node.args[1:] if op_name(node) == "transpose" and example(node).dim() == 4 else ()
    return node.args[0] if {dim % 4 for dim in dims if isinstance(dim, int)} == {2, 3} else None


def _dropped_score(match: Match) -> float:
    """What a boolean mask adds in eager. Some releases give cuDNN a finite number, so an empty row sees all keys."""
    mask, result = example(match.applied), example(match.result)
    if mask is None or mask.dtype != torch.bool or not result.is_cuda:
        return -math.inf
    is_finite = selected_kernel(match) == SDPBackend.CUDNN_ATTENTION and _cudnn_sees_dropped_keys(result.device)
    return torch.finfo(torch.float16).min if is_finite else -math.inf


@cache
def _cudnn_sees_dropped_keys(device: torch.device) -> bool:
    if torch.cuda.is_current_stream_capturing():
        raise Refused("it is compiled during a stream capture, in which eager's result cannot be asked for")
    with (
        unset_fake_temporarily(),
        torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION),
    ):
        ones = torch.ones(1, 1, TILE, TILE, dtype=torch.float16, device=device)
        return bool(torch.nn.functional.scaled_dot_product_attention(ones, ones, ones, ones == 0).any())
