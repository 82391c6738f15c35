"""varying-factors: writes an update whose factor is a float that varies, such as a learning rate, with a plain product.

    p.add_(g, alpha=-rate)      ->      p.add_(g * -rate)

Tracing passes such a float to a product at run time. In `alpha`, `value` or a `_foreach_` op it makes it a constant,
so that each new rate would compile the step again.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusecut.dialects.dtypes import math_type
from fusecut.frontend.graphs.dynamo_graph import called, emit, example, is_plain
from fusecut.frontend.rewrites.context import Context

# For each update: the keyword of its factor, the number of tensors that it takes, and what it does with the product.
_SCALED = {"add_": ("alpha", 2, "add_"), "sub_": ("alpha", 2, "sub_")}
_SCALED |= dict.fromkeys(("addcmul_", "addcdiv_"), ("value", 3, "add_"))
_BY_A_NUMBER = ("_foreach_mul_", "_foreach_div_", "_foreach_add_", "_foreach_sub_")


def run(gm: fx.GraphModule, context: Context) -> None:
    for node in [node for node in gm.graph.nodes if any(map(_varies, node.all_input_nodes))]:
        name = called(node)
        if str(node.target) == "prims.fma.default":
            if _varies(node.args[1]) and _are_floats([(node.args[0], node.args[2])]):
                total = emit(node, operator.add, _product(node, "add_", node.args[:1], node.args[1]), node.args[2])
                _replace(node, emit(node, "to", total, example(node).dtype))
        elif name in _BY_A_NUMBER and len(node.args) == 2 and not node.kwargs and _varies(node.args[1]):
            if isinstance(node.args[0], Sequence) and _are_floats([node.args[0]]):
                for tensor in node.args[0]:
                    _update(node, name.removeprefix("_foreach_"), tensor, node.args[1])
                _replace(node, None)
        elif name.removeprefix("_foreach_") in _SCALED:
            _rewrite_update(node, name.removeprefix("_foreach_"), is_foreach=name.startswith("_"))


def _varies(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and isinstance(example(arg), torch.SymFloat)


def _are_floats(groups: Sequence[Sequence[Any]]) -> bool:
    return all(is_plain(example(each)) and example(each).is_floating_point() for group in groups for each in group)


def _rewrite_update(node: fx.Node, name: str, is_foreach: bool) -> None:
    keyword, count, update = _SCALED[name]
    given: list[Any] = [*node.args, *node.kwargs.values()]
    *tensors, factor = given
    if len(tensors) != count or node.kwargs.keys() - {keyword} or not _varies(factor):
        return
    if is_foreach and not all(isinstance(each, Sequence) and len(each) == len(tensors[0]) for each in tensors):
        return
    if _are_floats(calls := list(zip(*tensors)) if is_foreach else [tensors]):
        made = [_update(node, update, written, _product(node, name, read, factor)) for written, *read in calls]
        _replace(node, None if is_foreach else made[0])


def _update(at: fx.Node, method: str, written: fx.Node, operand: fx.Node) -> fx.Node:
    with at.graph.inserting_before(at):
        node = at.graph.call_method(method, (written, operand))
    node.meta = at.meta | {"example_value": example(written)}
    return node


def _product(at: fx.Node, name: str, read: Sequence[fx.Node], factor: fx.Node) -> fx.Node:
    """In float32 for halves, so that only the sum is rounded."""
    first = emit(at, "to", read[0], math_type(example(read[0]).dtype))
    if name == "addcdiv_":
        return emit(at, operator.mul, emit(at, operator.truediv, first, read[1]), factor)
    scaled = emit(at, operator.mul, first, factor)
    return emit(at, operator.mul, scaled, read[1]) if name == "addcmul_" else scaled


def _replace(node: fx.Node, new: fx.Node | None) -> None:
    """The result of a `_foreach_` op is the list that it was given."""
    for user in list(node.users) if new is None else ():
        user.replace_all_uses_with(node.args[0][user.args[1]])
        node.graph.erase_node(user)
    if new is not None:
        node.replace_all_uses_with(new)
    node.graph.erase_node(node)
