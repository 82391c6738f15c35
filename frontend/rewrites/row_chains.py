"""Finds the ops around a large linear layer that treat each row by itself, up to results that are small.

A row is a position in all dimensions but the last. Reshapes of those dimensions vanish once rows are flattened, and
slices of them move to the chain's inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusecut.dialects.tuning import Tuning
from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import ELEMENTWISE, argument, example, hint, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.rewrites import chunk_sizes

RESHAPES = ("view", "reshape", "flatten")
CASTS = ("float", "to", "contiguous")
_SOFT_CAPS = ("mul", "div", "truediv", "tanh")
POINTWISE = ELEMENTWISE | frozenset(
    "tanh sigmoid exp expm1 log log1p sqrt rsqrt square pow relu gelu silu softplus logsigmoid type_as".split()  # noqa: SIM905
)
# They take `dim` second, and must be given the last one.
ALONG_A_ROW = frozenset("softmax log_softmax logsumexp sum mean amax amin argmax gather".split())  # noqa: SIM905
LOSSES = ("cross_entropy", "nll_loss", "kl_div")
_KNOWN = frozenset([*RESHAPES, *POINTWISE, *ALONG_A_ROW, *LOSSES, "getitem"])
# A result that is no more than this part of a row ends a chain.
_NARROW = 1 / 16


@dataclass(frozen=True)
class Chain:
    # In the graph's order. The linear layers come from outside it, and the ends go outside it.
    nodes: list[fx.Node]
    ends: list[fx.Node]
    # The slices of rows that come after each node, first to last.
    slices: dict[fx.Node, tuple[Any, ...]]


def keeps_columns(index: Any, rank: int) -> bool:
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
        loss for loss, each in logits.items() if is_plain(each) and chunk_sizes.count(tuning, each, each.itemsize) > 1
    ]


def reduction_of(loss: fx.Node) -> str | None:
    """A cross-entropy's `reduction`, or None where its deprecated arguments decide."""
    is_legacy = any(argument(loss, *place) is not None for place in ((3, "size_average"), (5, "reduce")))
    return None if is_legacy else argument(loss, 6, "reduction", "mean")


def is_alike_for_all_rows(linear: fx.Node) -> bool:
    weight, bias = (example(argument(linear, *place)) for place in ((1, "weight"), (2, "bias")))
    return weight.dim() == 2 and (bias is None or bias.dim() <= 1)


def path_from_linear(logits: fx.Node, effects: Effects, with_soft_caps: bool = False) -> list[fx.Node]:
    """The ops from a linear layer to `logits`, which may only slice rows and then reshape. Raises Refused."""
    path = [logits]
    while is_plain(value := example(node := path[0])):
        name = op_name(node)
        if len(node.users) != 1 or effects.is_written(node):
            raise Refused("something other than the loss reads, returns or writes the logits")
        if name == "linear":
            if not is_alike_for_all_rows(node):
                raise Refused("the linear layer has no weight matrix, or its bias is not the same for all rows")
            return path
        if not node.args or not is_plain(source := example(node.args[0])) or value.dim() < 2:
            break
        if name == "getitem":
            fits = keeps_columns(node.args[1], source.dim())
        elif name in RESHAPES:
            fits = "getitem" not in map(op_name, path) and value.dtype == source.dtype
        elif with_soft_caps and name in _SOFT_CAPS:
            fits = len(node.all_input_nodes) == 1 and value.dtype == source.dtype
        else:
            fits = name in CASTS and value.device == source.device
            fits = fits and value.dtype == torch.promote_types(value.dtype, source.dtype)
        if not fits or not same(value.shape[-1], source.shape[-1]):
            break
        path.insert(0, node.args[0])
    raise Refused("the logits do not come from a linear layer through slices of rows, reshapes and widening casts")


def is_total(node: fx.Node) -> bool:
    """Whether the op sums or averages all rows."""
    return op_name(node) in (*LOSSES, "sum", "mean") and example(node).dim() == 0


def chain_of(linear: fx.Node, is_source: Callable[[fx.Node], bool]) -> Chain:
    """Raises Refused. Other layers for which `is_source` holds join in, such as a teacher's."""
    least = hint(example(linear).shape[-1]) * _NARROW

    def is_wide(node: fx.Node) -> bool:
        value = example(node)
        return is_plain(value) and value.dim() > 1 and not _drops_columns(node) and hint(value.shape[-1]) > least

    def users(node: fx.Node) -> Collection[fx.Node]:
        if node not in sources and op_name(node) not in _KNOWN:
            raise Refused(f"`{node.name}` is not known to treat each row alone")
        return node.users

    sources = {linear}
    while True:
        wide = _reached(sources, users, is_wide)
        ends = [user for node in wide for user in node.users if user not in wide]
        above = _reached(
            [*wide, *ends], lambda node: () if op_name(node) == "linear" else node.all_input_nodes, is_wide
        )
        if not (found := set(filter(is_source, above)) - sources):
            break
        sources |= found
    # A narrow value that a wide op reads again, such as each row's maximum.
    later = _reached(wide, lambda node: node.users, lambda node: True)
    inside = {*ends, *_reached(wide, lambda node: node.all_input_nodes, later.__contains__)}
    nodes = [node for node in linear.graph.nodes if node in inside]
    for node in nodes:
        if node not in sources and not _treats_rows_alone(node, inside):
            raise Refused(f"`{node.name}` is not known to treat each row alone")
    return Chain(nodes, [node for node in nodes if not inside.issuperset(node.users)], _slices(nodes))


def _reached(start: Collection[fx.Node], step: Callable[[fx.Node], Any], allowed: Callable[[fx.Node], bool]) -> set:
    found, stack = set(start), list(start)
    while stack:
        fresh = [node for node in step(stack.pop()) if node not in found and allowed(node)]
        found.update(fresh)
        stack += fresh
    return found


def _drops_columns(node: fx.Node) -> bool:
    name = op_name(node)
    source: Any = example(node.all_input_nodes[0]) if name in ALONG_A_ROW else None
    return is_plain(source) and example(node).dim() < source.dim()


def is_by_row(node: fx.Node, operand: fx.Node) -> bool:
    """Whether an operand has a value for each row, where others are the same for all."""
    if not is_plain(example(operand)):
        return False
    if (name := op_name(node)) == "linear":
        return operand is argument(node, 0, "input")
    if name in ("cross_entropy", "nll_loss"):
        return operand is not argument(node, 2, "weight")
    return example(operand).dim() > 1


def _treats_rows_alone(node: fx.Node, inside: Collection[fx.Node]) -> bool:
    name, value = op_name(node), example(node)
    operands = [each for each in node.all_input_nodes if isinstance(example(each), torch.Tensor)]
    if not name or not is_plain(value) or not all(is_plain(example(each)) for each in operands):
        return False
    if any(each in inside and (example(each).dim() < 2 or _drops_columns(each)) for each in operands):
        return False
    source = example(operands[0])
    if any(example(each).device != value.device and example(each).dim() for each in operands):
        return False
    if name == "getitem":
        return keeps_columns(node.args[1], source.dim()) and len(node.all_input_nodes) == 1
    if name in RESHAPES:
        return value.dim() > 1 and value.dtype == source.dtype and same(value.shape[-1], source.shape[-1])
    by_row = [example(each) for each in operands if is_by_row(node, each)]
    if name in ("cross_entropy", "nll_loss"):
        is_old = argument(node, 3, "size_average") is not None or argument(node, 5, "reduce") is not None
        return not is_old and [each.dim() for each in by_row] in ([2, 1], [2, 2])
    if not by_row or not all(same(each.shape[:-1], by_row[0].shape[:-1]) for each in by_row):
        return False
    if name == "kl_div":
        is_old = argument(node, 2, "size_average") is not None or argument(node, 3, "reduce") is not None
        return not is_old and len(by_row) == 2 and same(by_row[0].shape, by_row[1].shape)
    if name in ALONG_A_ROW:
        dim = argument(node, 1, "dim")
        is_whole = dim is None and name in ("sum", "mean") and value.dim() == 0
        return source.dim() > 1 and (is_whole or (type(dim) is int and dim % source.dim() == source.dim() - 1))
    return name in POINTWISE and not node.kwargs.get("inplace") and node.kwargs.get("memory_format") is None


def _slices(nodes: list[fx.Node]) -> dict[fx.Node, tuple[Any, ...]]:
    found: dict[fx.Node, tuple[Any, ...]] = {}
    for node in reversed(nodes):
        wanted = [
            ((user.args[1],) if op_name(user) == "getitem" else ()) + found[user] if user in found else ()
            for user in node.users
        ]
        found[node] = wanted[0] if wanted else ()
        if any(each != found[node] for each in wanted) or (found[node] and op_name(node) in RESHAPES):
            raise Refused("the logits' rows are sliced in several ways, or after a reshape")
    return found
