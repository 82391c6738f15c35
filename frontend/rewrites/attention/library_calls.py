"""Replaces attention by the cheapest equal call of the library, given what is known of its mask."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import (
    call_on_examples,
    emit,
    erase_unused,
    example,
    hint,
    is_plain,
    op_name,
    same,
    same_strides,
)
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.rewrites.attention.masks import Pattern
from fusecut.frontend.rewrites.attention.matching import OTHER_NUMBERS, Match, Refuse
from fusecut.frontend.rewrites.attention.repeated_heads import unrepeated
from fusecut.frontend.torch_api.tensors import fused_sdp_choice, unset_fake_temporarily

_RESHAPES = ("transpose", "permute", "reshape", "flatten", "squeeze", "contiguous")
_ALL = slice(None)
# The bytes that the fused kernels load at once.
_ALIGNMENT = 16
# Kernels are chosen by whether lengths are 1 and whether they are equal, not by how long they are.
_PROBE_LENGTH = 16
# The kernels give a causal mask's -inf to scores that they have yet to scale, in float32.
_SAFE_SCALES = 1e-20, 1e20


class Rewriter:
    def __init__(self, effects: Effects, refuse: Refuse) -> None:
        self.effects, self.refuse = effects, refuse
        self.made: dict[Any, fx.Node] = {}
        self.replaced: dict[fx.Node, fx.Node] = {}
        self.unused: list[fx.Node] = []
        self.knows_kernels = not chooses_kernels(effects.switches)

    def rewrite(self, match: Match, pattern: Pattern) -> None:
        if match.keeps_eagers_kernel and pattern < Pattern.CAUSAL:
            raise Refused(OTHER_NUMBERS)
        if pattern < Pattern.CAUSAL and _needs_eagers_softmax(match):
            raise Refused("eager stores its scores, and a fused kernel has other gradients for a row without keys")
        old = match.result
        new = self._call(self._without_copies(self._without_repeated_heads(self._without_its_mask(match, pattern))))
        self.replaced[old] = laid_out_like(old, new, self.effects, True)
        self.unused.append(old)

    def finish(self) -> None:
        """Until now every op of the graph has kept its operands, which `effects` describes."""
        for old, new in self.replaced.items():
            old.replace_all_uses_with(new)
        erase_unused([*self.unused, *self.made.values()], also=self.unused)

    def _once(self, match: Match, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Emits an op, unless an earlier layer has the same."""
        key = (self.effects.stretch(match.result), target, repr(args), repr(kwargs))
        if key not in self.made or any(isinstance(arg, fx.Node) and self.effects.is_written(arg) for arg in args):
            self.made[key] = emit(match.result, target, *args, **kwargs)
        return self.made[key]

    def _without_its_mask(self, match: Match, pattern: Pattern) -> Match:
        if match.mask is None:
            return match
        if pattern < Pattern.CAUSAL:
            self.refuse(match.result, "its mask stays dense, as it is not known to be causal or all true")
            return match
        if pattern is Pattern.CAUSAL and not _is_safe_scale(match.scale):
            self.refuse(match.result, "its causal mask stays dense, as the kernels would scale its -inf wrongly")
            return match
        if match.bias is None:
            return replace(match, applied=None, is_causal=pattern is Pattern.CAUSAL)
        if pattern is Pattern.ALL:
            return replace(match, applied=match.bias)
        # The library takes a bias or is_causal, not both. One batch entry of the mask serves for all.
        mask = match.mask.node
        mask = self._once(match, operator.getitem, mask, (0,) * (example(mask).dim() - 2) + (_ALL, _ALL))
        if match.fill is None:
            return replace(match, applied=self._once(match, operator.add, match.bias, mask))
        choices = (match.fill, match.bias) if match.mask.negated else (match.bias, match.fill)
        return replace(match, applied=self._once(match, torch.where, mask, *choices))

    def _without_repeated_heads(self, match: Match) -> Match:
        try:
            key, value = (unrepeated(node, match.result, self.effects) for node in (match.key, match.value))
        except Refused as reason:
            self.refuse(match.result, reason)
            return match
        if key is None or value is None or not same(example(key).shape[1], example(value).shape[1]):
            return match
        if not same(example(match.key).shape[1], example(match.query).shape[1]):
            return match
        grouped = replace(match, key=key, value=value, enable_gqa=True)
        if self._stacks_heads(grouped) or self._is_fused(grouped):
            return grouped
        self.refuse(match.result, "its heads stay repeated, as the library has no fused kernel for groups of them")
        return match

    def _without_copies(self, match: Match) -> Match:
        """The fused kernels take heads with any aligned strides, so a `contiguous` before them is needless."""
        operands = {name: getattr(match, name) for name in ("query", "key", "value")}
        sources = {name: node.args[0] for name, node in operands.items() if self._is_needless_copy(node, match.result)}
        if not sources or not self._is_fused(match):
            return match
        self.unused += [operands[name] for name in sources]
        return replace(match, **sources)

    def _is_needless_copy(self, node: fx.Node, reader: fx.Node) -> bool:
        if op_name(node) != "contiguous" or list(node.users) != [reader] or not is_plain(example(node)):
            return False
        source, effects = node.args[0], self.effects
        # The library saves what it is given, so nobody else may write that. An input's address could be any.
        is_input = not effects.storages([source]).isdisjoint(effects.storages(node.graph.find_nodes(op="placeholder")))
        if is_input or effects.is_returned(source) or effects.is_written(source) or effects.is_written(node):
            return False
        *strides, last = (heads := example(source)).stride()
        is_aligned = all(same(step * heads.itemsize % _ALIGNMENT, 0) for step in (*strides, heads.storage_offset()))
        is_in_rows = same(last, 1) and is_aligned and not any(same(stride, 0) for stride in strides)
        return is_in_rows and effects.in_one_mode([source, node, reader])

    def _stacks_heads(self, match: Match) -> bool:
        """Whether the heads of a group can be the rows of one head, as in decoding. Every kernel can run that."""
        if match.enable_gqa is not True or not same(match.lengths[0], 1) or match.is_causal is not False:
            return False
        heads = [example(operand).shape[1] for operand in (match.query, match.key, match.value)]
        if not all(isinstance(count, int) for count in heads) or heads[1] != heads[2]:
            return False
        mask = example(match.applied)
        return hint(example(match.dropout)) == 0 and (mask is None or mask.dim() < 3 or same(mask.shape[-3], 1))

    def _is_fused(self, match: Match) -> bool:
        return self.knows_kernels and selected_kernel(match) not in (None, SDPBackend.MATH)

    def _compact(self, match: Match, mask: fx.Node) -> fx.Node:
        """The mask with four dimensions and no repeats but in the last, which the fused kernels want contiguous."""
        value = example(mask)
        repeats = [same(stride, 0) and not same(size, 1) for size, stride in zip(value.shape, value.stride()[:-1])]
        if value.dim() < 4 or (any(repeats) and not value.requires_grad):
            index = [slice(0, 1) if repeat and not value.requires_grad else _ALL for repeat in repeats]
            mask = self._once(match, operator.getitem, mask, (None,) * (4 - value.dim()) + tuple(index))
        if not same(example(mask).shape[-1], match.lengths[1]):
            mask = self._once(match, "expand", mask, -1, -1, -1, self._once(match, "size", match.value, -2))
        return mask if same(example(mask).stride(-1), 1) else self._once(match, "contiguous", mask)

    def _call(self, match: Match) -> fx.Node:
        at, dtype = match.result, example(match.result).dtype

        def cast(node: fx.Node) -> fx.Node:
            # What autocast would do, spelled out so that the example has the layout of the real result.
            return node if example(node).dtype in (dtype, torch.bool) else emit(at, "to", node, dtype)

        query, key, value = map(cast, (match.query, match.key, match.value))
        mask = None if match.applied is None else self._compact(match, match.applied)
        stacks = self._stacks_heads(match)
        if stacks:
            query = emit(at, "unflatten", emit(at, "squeeze", query, 2), 1, (example(key).shape[1], -1))
        settings = {"dropout_p": match.dropout, "is_causal": match.is_causal, "scale": match.scale}
        settings["enable_gqa"] = False if stacks else match.enable_gqa
        with torch.autocast(example(at).device.type, enabled=False):
            result = emit(
                at, scaled_dot_product_attention, query, key, value, attn_mask=mask and cast(mask), **settings
            )
        if mask is not None and result.kwargs["attn_mask"] is not mask:
            # Only autocast may round a mask: outside it, a float32 mask goes with half-precision operands as it is.
            self.unused.append(result.kwargs["attn_mask"])
            result.update_kwarg("attn_mask", mask)
        return emit(at, "unsqueeze", emit(at, "flatten", result, 1, 2), 2) if stacks else result


def chooses_kernels(nodes: Iterable[fx.Node]) -> bool:
    """Inside `sdpa_kernel`, the kernels that may be chosen are not those that may be chosen now."""
    return any(callable(node.target) and node.target.__module__ == torch.nn.attention.__name__ for node in nodes)


def laid_out_like(old: fx.Node, new: fx.Node, effects: Effects, is_saved_in_eager: bool) -> fx.Node:
    """`new` to stand for `old`. Fused attention saves its result, which a matmul does not."""
    is_handed_out = effects.is_written(old) or (not is_saved_in_eager and effects.is_returned(old))
    if not is_handed_out and _strides_are_forgotten(old, example(new), effects):
        return new
    order = sorted(range(example(old).dim()), key=lambda dim: -hint(example(old).stride(dim)))
    new = emit(old, "clone", emit(old, "permute", new, order), memory_format=torch.contiguous_format)
    return emit(old, "permute", new, [order.index(dim) for dim in range(len(order))])


def _needs_eagers_softmax(match: Match) -> bool:
    """Fused kernels save a log-sum-exp, in which a row of -1e9 swallows the log of its sum."""
    mask = example(match.applied)
    is_added = mask is not None and mask.is_floating_point() and example(match.result).requires_grad
    return is_added and selected_kernel(match, as_it_is=True) == SDPBackend.MATH != selected_kernel(match)


def selected_kernel(match: Match, as_it_is: bool = False) -> SDPBackend | None:
    """Asks PyTorch which kernel it would run, with small real tensors. None if it would run none.

    Unless it is taken `as_it_is`, the mask gets four dimensions and contiguous rows.
    """
    result = example(match.result)
    query, key, value = map(example, (match.query, match.key, match.value))
    rows, columns = (min(hint(length), _PROBE_LENGTH) for length in match.lengths)
    if rows == columns > 1 and not same(*match.lengths):
        columns *= 2

    def probe(like: Tensor, *shape: Any, dtype: torch.dtype = result.dtype) -> Tensor:
        return torch.empty(1, *map(hint, shape), dtype=dtype, device=result.device, requires_grad=like.requires_grad)

    with unset_fake_temporarily(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        operands = [probe(x, x.shape[1], n, x.shape[3]) for x, n in ((query, rows), (key, columns), (value, columns))]
        mask = None if match.applied is None else probe(example(match.applied), 1, rows, columns)
        if mask is not None and as_it_is and (given := example(match.applied)).dim():
            mask = mask if same(given.stride(-1), 1) else mask.mT.contiguous().mT
            mask = mask[(0,) * (4 - given.dim())]
        dropout, is_causal = hint(example(match.dropout)), bool(hint(example(match.is_causal)))
        try:
            return SDPBackend(fused_sdp_choice(*operands, mask, dropout, is_causal, enable_gqa=match.enable_gqa))
        except RuntimeError:
            return None


def _is_safe_scale(scale: Any) -> bool:
    """The library's call is specialized on a symbolic scale, so its traced value decides."""
    return scale is None or _SAFE_SCALES[0] < (hint(example(scale)) or 0) < _SAFE_SCALES[1]


def _strides_are_forgotten(node: fx.Node, instead: Tensor, effects: Effects) -> bool:
    """Whether nothing would change downstream if the node's value had the strides of `instead`.

    A copy may then become a view or a view a copy, which only a write or the caller could tell.
    """
    if same_strides(example(node), instead):
        return True
    if effects.is_returned(node):
        return False
    for user in node.users:
        if op_name(user) in ("linear", "size", *(("matmul",) if instead.dim() > 2 else ())):
            continue
        if op_name(user) not in _RESHAPES or effects.is_written(user):
            return False
        new = call_on_examples(user, {node: instead})
        if effects.is_returned(user) and storage_of(new) == storage_of(instead):
            return False
        if not _strides_are_forgotten(user, new, effects):
            return False
    return True
