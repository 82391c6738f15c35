"""Finds attention in a graph from Dynamo: calls of the library, and softmax(QK^T * scale + mask)V written out."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, called, example, hint, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.rewrites.attention.masks import Mask, drops, recipe, why_unreadable
from fusecut.frontend.rewrites.attention.reading import ToRead

_MATMULS = ("matmul", "bmm")
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous")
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
    # Only where it is written out: its ops, and the numbers that multiply and divide the scores. `key` is transposed.
    steps: list[fx.Node] = field(default_factory=list)
    factors: list[Any] = field(default_factory=list)
    divisors: list[Any] = field(default_factory=list)

    @property
    def is_written_out(self) -> bool:
        return bool(self.steps)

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
        if self.mask_to_read is None or self.bias is not None or self.is_written_out:
            return False
        sources = filter(None, (source_of(node.stack_trace) for node in recipe(self.mask_to_read.node)))
        return any(PurePath(source.file).match("transformers/masking_utils.py") for source in sources)

    @property
    def to_read(self) -> ToRead:
        return ToRead(
            self.mask_to_read, self.is_written_out, same(self.lengths[0], 1), self.has_dropout, self.keeps_eagers_kernel
        )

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


def has_candidates(graph: fx.Graph) -> bool:
    return any(op_name(node) in ("scaled_dot_product_attention", "softmax") for node in graph.nodes)


def find_matches(graph: fx.Graph, effects: Effects, eager_random: bool, refuse: Refuse) -> list[Match]:
    matches = []
    for node in graph.nodes:
        try:
            match = None
            if op_name(node) == "scaled_dot_product_attention":
                match = _with_its_mask(node, effects, refuse)
            elif op_name(node) in _MATMULS:
                match = _written_out(node, effects)
            if match and eager_random and match.has_dropout:
                match.keeps_eagers_kernel = True
                if not match.has_a_mask_for_tracing:
                    raise Refused(OTHER_NUMBERS)
        except Refused as reason:
            refuse(node, reason)
        else:
            matches += [match] if match else []
    return matches


def find_given_masks(call: fx.Node, body: fx.Graph, outer: Effects, inner: Effects, eager_random: bool) -> list[Match]:
    """The library's calls in a checkpoint whose masks are its arguments, and can be read before the graph."""
    given = dict(zip(body.find_nodes(op="placeholder"), call.args[1:], strict=True))
    matches = []
    for node in body.nodes:
        if op_name(node) == "scaled_dot_product_attention":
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
    """The ways to read an op as scores with a mask applied: the scores, the mask, and what a dropped key gets."""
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


def _is_factor(arg: Any) -> bool:
    number = example(arg)
    return isinstance(number, int | float | torch.SymInt | torch.SymFloat) and 0 < (hint(number) or 0) < math.inf


def _written_out(result: fx.Node, effects: Effects) -> Match | None:
    """Walks from the matmul with the values back to the matmul of queries and keys."""
    if len(result.args) != 2 or result.kwargs or not all(is_plain(example(node)) for node in (result, *result.args)):
        return None
    node, value = result.args
    if example(node).dim() not in (3, 4) or example(value).dim() != example(node).dim():
        return None
    # The probabilities have as many rows as the queries, and stand in for them until those are found.
    match = Match(result, node, node, value)

    def advance(to: Any) -> Any:
        match.steps.append(node)
        return to

    def skip_casts() -> None:
        nonlocal node
        while op_name(node) in _CASTS and node.args:
            node = advance(node.args[0])

    skip_casts()
    if op_name(node) == "dropout" and node.args:
        training = argument(node, 2, "training", node.kwargs.get("train", True))
        if not isinstance(training, bool):
            return None
        match.dropout = argument(node, 1, "p", 0.5) if training else 0.0
        node = advance(node.args[0])
        skip_casts()
    if op_name(node) != "softmax" or not node.args:
        return None
    if argument(node, 1, "dim") not in (-1, example(node).dim() - 1):
        raise Refused("the softmax is not over the keys")
    node = advance(node.args[0])
    skip_casts()
    if ways := _maskings(match, node, effects):
        scores, match.mask, match.fill = ways[0]
        match.applied, node = match.mask.node, advance(scores)
    while op_name(node) not in _MATMULS:
        name = op_name(node)
        scales = name in ("mul", "div", "truediv") and not node.kwargs and len(node.args) == 2
        if name in _CASTS and node.args:
            node = advance(node.args[0])
        elif scales and _is_factor(node.args[1]):
            (match.factors if name == "mul" else match.divisors).append(node.args[1])
            node = advance(node.args[0])
        elif scales and name == "mul" and _is_factor(node.args[0]):
            match.factors.append(node.args[0])
            node = advance(node.args[1])
        else:
            raise Refused(
                f"the scores come from `{called(node) or node.op}`, which is not a matmul, a positive scale or a mask "
                "that can be read beforehand"
            )
    if len(node.args) != 2 or node.kwargs:
        raise Refused("the matmul of queries and keys takes keywords")
    match.query, match.key = advance(node.args)
    _check_written_out(match, effects)
    return match


def _check_written_out(match: Match, effects: Effects) -> None:
    result, operands, first = example(match.result), (match.query, match.key, match.value), match.steps[-1]
    if not all(is_plain(example(node)) for node in (*operands, *match.steps)) or not result.is_floating_point():
        raise Refused("its tensors are not ordinary floating-point ones")
    if not effects.in_one_mode([*match.steps, match.result]):
        raise Refused("autocast or gradient mode may change between its steps")
    is_stale = any(effects.is_written_between(node, first, match.result) for node in operands[:2])
    if is_stale or any(map(effects.is_written, match.steps)):
        raise Refused("the queries, keys or scores may be written between its steps")
    if any(len(step.users) != 1 for step in match.steps) or match.value in match.steps:
        raise Refused("something else reads or returns the scores or probabilities")
    scores = example(first)
    for value in map(example, match.steps):
        if scores.dtype != result.dtype or torch.promote_types(value.dtype, result.dtype) != value.dtype:
            raise Refused("a cast rounds the scores, and the library would not")
        if value.device != result.device or not same(value.shape, scores.shape):
            raise Refused("the scores change their shape or device")
    if not 0 <= (hint(example(match.dropout)) or 0) < 1:
        raise Refused("its dropout drops everything")
    if not all(same(example(operand).shape[:-2], result.shape[:-2]) for operand in operands):
        raise Refused("its operands are broadcast")
