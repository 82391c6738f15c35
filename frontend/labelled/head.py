"""Finds the end of Dynamo's graph that needs only the labelled rows: an output layer, its loss, and sums with that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs import modes
from fusecut.frontend.graphs.dynamo_graph import CHEAP, argument, example, hint, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.torch_api.tensors import tree_leaves

RESHAPES = ("view", "reshape", "flatten")
CASTS = ("float", "to", "contiguous")
_SOFT_CAPS = ("mul", "div", "truediv", "tanh")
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
    if _reduction_of(loss) not in ("mean", "sum"):
        raise Refused("the loss is not a mean or sum")
    path = _path_from_linear(argument(loss, 0, "input"), effects)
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


def _keeps_columns(index: Any, rank: int) -> bool:
    """Whether an index only slices, and leaves the last dimension whole."""
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    return parts[-1] in (..., slice(None)) or (... not in parts and len(parts) < rank)


def large_losses(graph: fx.Graph, tuning: Tuning) -> list[fx.Node]:
    """The cross-entropies whose logits are more than one chunk."""
    losses = (node for node in graph.nodes if op_name(node) == "cross_entropy")
    logits = {loss: example(argument(loss, 0, "input")) for loss in losses}
    return [
        loss
        for loss, each in logits.items()
        if is_plain(each) and hint(each.numel()) * each.itemsize > tuning.row_chunk_bytes
    ]


def _reduction_of(loss: fx.Node) -> str | None:
    """A cross-entropy's `reduction`, or None where its deprecated arguments decide."""
    is_legacy = any(argument(loss, *place) is not None for place in ((3, "size_average"), (5, "reduce")))
    return None if is_legacy else argument(loss, 6, "reduction", "mean")


def _is_alike_for_all_rows(linear: fx.Node) -> bool:
    weight, bias = (example(argument(linear, *place)) for place in ((1, "weight"), (2, "bias")))
    return weight.dim() == 2 and (bias is None or bias.dim() <= 1)


def _path_from_linear(logits: fx.Node, effects: Effects) -> list[fx.Node]:
    """The ops from a linear layer to `logits`, which may only slice rows, reshape and soft-cap. Raises Refused."""
    path = [logits]
    while is_plain(value := example(node := path[0])):
        name = op_name(node)
        if len(node.users) != 1 or effects.is_written(node):
            raise Refused("something other than the loss reads, returns or writes the logits")
        if name == "linear":
            if not _is_alike_for_all_rows(node):
                raise Refused("the linear layer has no weight matrix, or its bias is not the same for all rows")
            return path
        if not node.args or not is_plain(source := example(node.args[0])) or value.dim() < 2:
            break
        if name == "getitem":
            fits = _keeps_columns(node.args[1], source.dim())
        elif name in RESHAPES:
            fits = "getitem" not in map(op_name, path) and value.dtype == source.dtype
        elif name in _SOFT_CAPS:
            fits = len(node.all_input_nodes) == 1 and value.dtype == source.dtype
        else:
            fits = name in CASTS and value.device == source.device
            fits = fits and value.dtype == torch.promote_types(value.dtype, source.dtype)
        if not fits or not same(value.shape[-1], source.shape[-1]):
            break
        path.insert(0, node.args[0])
    raise Refused("the logits do not come from a linear layer through slices of rows, reshapes and widening casts")
