"""Finds the end of Dynamo's graph that needs only the labelled rows: an output layer, its loss, and sums with that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs import modes
from fusecut.frontend.graphs.dynamo_graph import CHEAP, argument, example, is_plain, op_name
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.rewrites.row_chains import path_from_linear, reduction_of
from fusecut.frontend.torch_api.tensors import tree_leaves

# What may follow the loss. Autocast changes none of these.
_AFTER_THE_LOSS = frozenset(["add", "sub", "mul", "div", "truediv", "neg", "float", "to", "detach", "clone"])


@dataclass(frozen=True)
class Head:
    # From the linear layer to the logits.
    path: list[fx.Node]
    loss: fx.Node
    after: list[fx.Node]
    mode: modes.Mode

    @property
    def hidden(self) -> fx.Node:
        return argument(self.path[0], 0, "input")

    @property
    def labels(self) -> fx.Node:
        return argument(self.loss, 1, "target")

    @property
    def nodes(self) -> list[fx.Node]:
        return [*self.path, self.loss, *self.after]

    @property
    def operands(self) -> list[fx.Node]:
        """What it takes from the rest of the graph, the hidden states and the labels first."""
        inside = set(self.nodes)
        found = (each for node in self.nodes for each in node.all_input_nodes if each not in inside)
        return list(dict.fromkeys([self.hidden, self.labels, *(each for each in found if not _is_a_size(each))]))


def _is_a_size(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt | torch.Size | int)


def ignored_label(loss: fx.Node) -> Any:
    return argument(loss, 4, "ignore_index", -100)


def makers_of_labels(loss: fx.Node, effects: Effects) -> list[fx.Node]:
    """The inputs and ops that give the labels, in order. Raises Refused unless they can run before the graph."""
    found = [labels := argument(loss, 1, "target")]
    if not is_plain(example(labels)) or example(labels).dim() != 1 or example(labels).dtype != torch.int64:
        raise Refused("the loss does not take one label for each row")
    for node in found:
        value = example(node)
        is_whole = not isinstance(value, Tensor) or (is_plain(value) and not value.is_floating_point())
        if not is_whole or effects.is_written(node) or (node.op != "placeholder" and op_name(node) not in CHEAP):
            raise Refused("the labels cannot be computed before the graph runs")
        found += [each for each in node.all_input_nodes if each not in found]
    return sorted(found, key=effects.position.__getitem__)


def head_of(loss: fx.Node, effects: Effects) -> Head:
    """Raises Refused."""
    if reduction_of(loss) not in ("mean", "sum"):
        raise Refused("the loss is not a mean or sum")
    path = path_from_linear(argument(loss, 0, "input"), effects, with_soft_caps=True)
    after = _after(loss, effects)
    graph = list(effects.position)
    mode = dict(zip(graph, modes.before_each(graph, set(effects.switches))))
    if (own := mode[loss]) is None or not effects.in_one_mode([path[0], loss]):
        raise Refused("autocast or gradient mode may change between the linear layer and the loss")
    head = Head(path, loss, after, own)
    for node in (*after, *(each for each in head.operands if getattr(example(each), "requires_grad", False))):
        if node.op != "placeholder" and ((its := mode[node]) is None or its.has_grad != own.has_grad):
            raise Refused("gradient mode may change around the loss")
    if not all(is_plain(example(each)) and each.op != "get_attr" for each in head.operands):
        raise Refused("an operand is not an ordinary tensor")
    if any(effects.is_written_between(each, path[0], graph[-1]) for each in head.operands):
        raise Refused("an operand may be written after the linear layer")
    computing = (path[0], loss, *after, *(node for node in path if op_name(node) == "getitem"))
    if any(_is_a_size(each) for node in computing for each in node.all_input_nodes):
        raise Refused("the loss is computed with a size")
    uses = tree_leaves([(node.args, node.kwargs) for node in head.nodes])
    if any(sum(use is each for use in uses) > 1 for each in (head.hidden, head.labels)):
        raise Refused("all rows of the hidden states or the labels are needed")
    if example(head.hidden).dim() < 2:
        raise Refused("the linear layer takes one row")
    return head


def _after(loss: fx.Node, effects: Effects) -> list[fx.Node]:
    found = [loss]
    for node in found:
        if effects.is_written(node) or (node is not loss and op_name(node) not in _AFTER_THE_LOSS):
            raise Refused("more than simple arithmetic follows the loss")
        found += [user for user in node.users if user.op != "output" and user not in found]
    return sorted(found[1:], key=effects.position.__getitem__)
