"""Describes the calls of the library's attention in a graph from Dynamo, with the masks that can be read beforehand."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, example, hint, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.rewrites.attention.masks import Mask, drops, recipe, why_unreadable
from fusecut.frontend.rewrites.attention.reading import ToRead

OTHER_NUMBERS = "another kernel's dropout would not draw eager's numbers"
# Notes a near match, with the reason why it is left as it is.
Refuse = Callable[[fx.Node, object], None]


@dataclass
class Match:
    result: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    # The tensor that is applied to the scores, and the part of it that can be read before the graph runs.
    applied: fx.Node | None = None
    mask: Mask | None = None
    # The same mask outside the checkpoint that holds the attention, if one does.
    outside: Mask | None = None
    # Where `mask` is only a part: the bias that it selects from or is added to.
    bias: fx.Node | None = None
    # The score that replaces a dropped key's. None if the mask is added.
    fill: Any = None
    dropout: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
    # Whether it must draw what eager's kernel draws.
    keeps_eagers_kernel: bool = False

    @property
    def lengths(self) -> tuple[Any, Any]:
        """The number of queries and of keys."""
        return example(self.query).shape[-2], example(self.value).shape[-2]

    @property
    def has_dropout(self) -> bool:
        return hint(example(self.dropout)) != 0

    @property
    def mask_to_read(self) -> Mask | None:
        return self.outside or self.mask

    @property
    def has_a_mask_for_tracing(self) -> bool:
        """transformers builds every mask while it is traced. In eager it leaves out one that is causal or all true."""
        if self.mask_to_read is None or self.bias is not None:
            return False
        sources = filter(None, (source_of(node.stack_trace) for node in recipe(self.mask_to_read.node)))
        return any(PurePath(source.file).match("transformers/masking_utils.py") for source in sources)

    @property
    def to_read(self) -> ToRead:
        return ToRead(self.mask_to_read, same(self.lengths[0], 1), self.has_dropout, self.keeps_eagers_kernel)

    def mask_of(self, node: Any, effects: Effects, negated: bool = False) -> Mask | None:
        if not isinstance(node, fx.Node) or not is_plain(value := example(node)) or why_unreadable(node, effects):
            return None
        if value.dtype != torch.bool and not value.is_floating_point():
            return None
        return Mask(node, negated, same(tuple(value.shape[-2:]), self.lengths))

    def covers(self, node: fx.Node) -> bool:
        """Whether a tensor broadcasts to the scores without enlarging them."""
        scores = (*example(self.result).shape[:-2], *self.lengths)
        shape = example(node).shape
        return len(shape) <= len(scores) and all(same(a, 1) or same(a, b) for a, b in zip(shape[::-1], scores[::-1]))


def is_library_call(node: fx.Node) -> bool:
    return op_name(node) == "scaled_dot_product_attention"


def has_candidates(graph: fx.Graph) -> bool:
    return any(is_library_call(node) or op_name(node) == "softmax" for node in graph.nodes)


def find_matches(graph: fx.Graph, effects: Effects, eager_random: bool, refuse: Refuse) -> list[Match]:
    matches = []
    for node in filter(is_library_call, graph.nodes):
        try:
            match = _with_its_mask(node, effects, refuse)
            match.keeps_eagers_kernel = eager_random and match.has_dropout
            if match.keeps_eagers_kernel and not match.has_a_mask_for_tracing:
                raise Refused(OTHER_NUMBERS)
            matches.append(match)
        except Refused as reason:
            refuse(node, reason)
    return matches


def find_given_masks(call: fx.Node, body: fx.Graph, outer: Effects, inner: Effects, eager_random: bool) -> list[Match]:
    """The library's calls in a checkpoint whose masks are its arguments, and can be read before the graph."""
    given = dict(zip(body.find_nodes(op="placeholder"), call.args[1:], strict=True))
    matches = []
    for node in filter(is_library_call, body.nodes):
        with suppress(Refused):
            match = library_call(node)
            match.mask = match.mask_of(match.applied, inner)
            match.outside = match.mask_of(given.get(match.applied), outer)
            match.keeps_eagers_kernel = eager_random and match.has_dropout
            if match.mask and match.outside and (not match.keeps_eagers_kernel or match.has_a_mask_for_tracing):
                matches.append(match)
    return matches


def library_call(node: fx.Node) -> Match:
    match = Match(node, *(argument(node, number, name) for number, name in enumerate(("query", "key", "value"))))
    applied = match.applied = argument(node, 3, "attn_mask")
    match.dropout, match.is_causal = argument(node, 4, "dropout_p", 0.0), argument(node, 5, "is_causal", False)
    match.scale, match.enable_gqa = node.kwargs.get("scale"), node.kwargs.get("enable_gqa", False)
    tensors = [node, match.query, match.key, match.value]
    if not all(is_plain(example(tensor)) and example(tensor).dim() == 4 for tensor in tensors):
        raise Refused("its operands are not ordinary tensors of four dimensions")
    if applied and (match.is_causal is not False or not is_plain(example(applied)) or not match.covers(applied)):
        raise Refused("its mask comes with `is_causal`, is larger than the scores, or is not an ordinary tensor")
    return match


def _with_its_mask(node: fx.Node, effects: Effects, refuse: Refuse) -> Match:
    match = library_call(node)
    if (applied := match.applied) is None:
        return match
    match.mask = match.mask_of(applied, effects)
    if match.mask is None and example(applied).is_floating_point() and not effects.is_written(applied):
        _split_bias(match, applied, effects)
    if match.mask is None:
        refuse(node, f"its mask stays dense, and is not read: {why_unreadable(applied, effects)}")
    return match


def _split_bias(match: Match, applied: fx.Node, effects: Effects) -> None:
    """Looks for a readable mask that was merged into a bias, such as a learned one."""
    for bias, mask, fill in _maskings(match, applied, effects) if effects.in_one_mode([applied, match.result]) else ():
        value = example(bias)
        if is_plain(value) and value.dtype == example(applied).dtype and not effects.is_written(bias):
            match.bias, match.mask, match.fill = bias, mask, fill
            return


def _maskings(match: Match, node: fx.Node, effects: Effects) -> list[tuple[Any, Mask, Any]]:
    """The ways to read an op as a bias with a mask applied: the bias, the mask, and what a dropped key gets."""
    name, args = op_name(node), node.args
    ways: list[tuple[Any, Any, bool, Any]] = []
    if name == "add" and len(args) == 2 and not node.kwargs:
        ways = [(args[0], args[1], False, None), (args[1], args[0], False, None)]
    elif name == "masked_fill":
        ways = [(args[0], argument(node, 1, "mask"), True, _constant(argument(node, 2, "value"), effects))]
    elif name == "where" and len(args) == 3:
        condition, chosen, other = args if node.op == "call_function" else (args[1], args[0], args[2])
        ways = [
            (chosen, condition, False, _constant(other, effects)),
            (other, condition, True, _constant(chosen, effects)),
        ]
    found = []
    for scores, tensor, negated, fill in ways:
        mask = match.mask_of(tensor, effects, negated)
        if mask is None or not isinstance(scores, fx.Node) or not example(node).is_floating_point():
            continue
        is_boolean = example(tensor).dtype == torch.bool
        if not is_boolean if name == "add" else is_boolean and fill is not None and drops(fill, example(node).dtype):
            found.append((scores, mask, fill))
    return found


def _constant(arg: Any, effects: Effects) -> float | None:
    """The number that an argument is, or that fills a 0-d tensor."""
    if isinstance(arg, fx.Node):
        value = example(arg)
        if (
            not is_plain(value)
            or value.dim()
            or value.requires_grad
            or not value.is_floating_point()
            or effects.is_written(arg)
        ):
            return None
        if op_name(arg) == "full":
            return _constant(argument(arg, 1, "fill_value"), effects)
        return _constant(arg.args[0], effects) if op_name(arg) in ("tensor", "scalar_tensor") and arg.args else None
    return float(arg) if isinstance(arg, int | float) else None
