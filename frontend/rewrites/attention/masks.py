"""Finds out what an attention mask holds, by running the ops that make it apart from the rest of the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.graphs.dynamo_graph import (
    CHEAP,
    ELEMENTWISE,
    call,
    called,
    example,
    hint,
    is_plain,
    op_name,
    same,
)
from fusecut.frontend.graphs.effects import Effects

# An added score this low leaves a key no weight. It is -1e9, the usual stand-in for -inf, as bfloat16 rounds it.
_DROPPED = -9.9e8
# The cheap ops that autocast has a rule for.
_AUTOCAST = ("sum", "cumsum", "pow", "cat", "stack", "pad")


class Pattern(IntEnum):
    """What is known of a mask. Where several hold, the highest is the cheapest to run."""

    UNKNOWN = 0
    CAUSAL = 1  # keeps key k for query q if k <= q, as is_causal does
    ALL = 2  # keeps every key


class Dependence(Enum):
    NOTHING = auto()
    SIZES = auto()
    DATA = auto()


def drops(score: float, dtype: torch.dtype) -> bool:
    return score <= _lowest_kept(dtype)


def _lowest_kept(dtype: torch.dtype) -> float:
    return max(_DROPPED, torch.finfo(dtype).min)


@dataclass(frozen=True)
class Mask:
    """A tensor that broadcasts to the scores. If it is boolean, true keeps a key, or drops it if `negated`."""

    node: fx.Node
    negated: bool
    # Whether the tensor has an entry for each query and key, as a causal mask must.
    is_full: bool


def recipe(node: fx.Node) -> set[fx.Node]:
    """The nodes that make a mask, as far back as they are cheap."""
    found, stack = {node}, [node]
    while stack:
        if not _is_size(step := stack.pop()) and op_name(step) in CHEAP:
            fresh = set(step.all_input_nodes[_takes_only_a_type(step) :]) - found
            found |= fresh
            stack += fresh
    return found


def why_unreadable(node: fx.Node, effects: Effects) -> str | None:
    """Why running a mask's recipe before the graph might not give what the graph will."""
    steps = sorted((step for step in recipe(node) if not _is_size(step)), key=effects.position.__getitem__)
    for step in steps:
        value = example(step)
        if step.op != "placeholder" and op_name(step) not in CHEAP:
            return f"it is computed by `{called(step) or step.op}`"
        if isinstance(value, Tensor) and (not is_plain(value) or value.requires_grad):
            return "it needs a gradient, or is not an ordinary tensor"
        if effects.is_written(step):
            return "it, or a tensor that it is made from, may be written"
        if op_name(step) in _AUTOCAST and any(map(_is_half, step.all_input_nodes)):
            return "autocast may change how it is computed"
    return None


def _is_half(node: fx.Node) -> bool:
    return getattr(example(node), "dtype", None) in HALVES


def _is_size(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt) and hint(example(node)) is not None


def _takes_only_a_type(node: fx.Node) -> bool:
    """Whether the op needs only the dtype and device of its first operand."""
    return op_name(node) in ("new_ones", "new_zeros", "new_full") and is_plain(example(node.args[0]))


def dependence(nodes: set[fx.Node]) -> Dependence:
    if any(node.op == "placeholder" and not _is_size(node) for node in nodes):
        return Dependence.DATA
    return Dependence.SIZES if any(map(_is_size, nodes)) else Dependence.NOTHING


def size_symbols(graph: fx.Graph) -> dict[int, Any]:
    """Argument number -> symbol. Dynamo passes each symbolic size of a graph as an argument."""
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    return {number: example(node).node.expr for number, node in arguments if _is_size(node)}


class Reader:
    """Reads the patterns of some masks of one graph from that graph's arguments, with one wait for the device."""

    def __init__(self, masks: Sequence[Mask], tuning: Tuning) -> None:
        self.masks, self.tuning = list(masks), tuning
        nodes = list(masks[0].node.graph.nodes) if masks else []
        needed = set().union(*(recipe(mask.node) for mask in masks))
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self.inputs = {node: number for number, node in enumerate(placeholders) if node in needed}
        self.symbols = size_symbols(masks[0].node.graph) if masks else {}
        # Taken now, because a later compilation may replace a symbol by the value that it assumes.
        self.numbers = {node: _formula(example(node)) for node in needed if _is_size(node)}
        self.shapes = {node: [*map(_formula, example(node).shape)] for node in needed if is_plain(example(node))}
        formulas = [*self.numbers.values(), *(size for shape in self.shapes.values() for size in shape)]
        used = {symbol for formula in formulas for symbol in getattr(formula, "free_symbols", ())}
        self.knows_sizes = used <= set(self.symbols.values())
        # Layers often make the same mask again. Each op is run only as the first of its equals.
        self.first: dict[fx.Node, fx.Node] = {}
        seen: dict[str, fx.Node] = {}
        for node in filter(needed.__contains__, nodes):
            operands = fx.node.map_arg((node.args, node.kwargs), lambda operand: self.first.get(operand, operand))
            self.first[node] = seen.setdefault(repr((node.target, operands)), node)
        self.by_rows = {node for node in needed if _splits_into_rows(node)}

    def read(self, args: Sequence[Any]) -> list[Pattern]:
        keys = [(self.first[mask.node], mask.negated, mask.is_full) for mask in self.masks]
        if not self.knows_sizes:
            return [Pattern.UNKNOWN] * len(keys)
        sizes = {symbol: args[number] for number, symbol in self.symbols.items()}
        values = {node: args[number] for node, number in self.inputs.items()}
        values |= {node: _size(formula, sizes) for node, formula in self.numbers.items()}
        found: dict[Any, Tensor] = {}
        with torch.no_grad():
            for key in dict.fromkeys(keys):
                if (tests := self._test(Mask(*key), values, sizes)) is not None:
                    found[key] = tests
        device = next((tests.device for tests in found.values()), None)
        passed = dict(zip(found, torch.stack([t.to(device) for t in found.values()]).tolist() if found else []))
        return [Pattern(max((n for n, ok in enumerate(passed.get(key, ()), 1) if ok), default=0)) for key in keys]

    def _test(self, mask: Mask, values: dict[fx.Node, Any], sizes: dict[Any, int]) -> Tensor | None:
        """Whether each pattern after UNKNOWN holds, as a tensor on the mask's device."""
        shape = [_size(size, sizes) for size in self.shapes[mask.node]]
        elements, rows = math.prod(shape), shape[-2] if len(shape) > 1 else 1
        if elements == 0:
            return None
        if elements <= self.tuning.mask_block_elements or rows == 1:
            return _tests(self._whole(mask.node, values), mask, 0)
        for node in self._made_whole(mask.node):
            if math.prod(_size(size, sizes) for size in self.shapes.get(node, ())) > self.tuning.max_mask_elements:
                return None
        step = max(1, self.tuning.mask_block_elements * rows // elements)
        blocks = [slice(start, start + step) for start in range(0, rows, step)]
        return torch.stack([_tests(self._rows(mask.node, b, values, {}), mask, b.start) for b in blocks]).all(0)

    def _made_whole(self, node: fx.Node) -> set[fx.Node]:
        if node not in self.by_rows:
            return {step for step in recipe(node) if step.op != "placeholder"}
        return set().union(*map(self._made_whole, node.all_input_nodes))

    def _whole(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        node = self.first[node]
        if node not in values:
            given = {}
            if _takes_only_a_type(node):
                model = example(node.args[0])
                given[node.args[0]] = torch.empty(0, dtype=model.dtype, device=model.device)
            values[node] = call(node, lambda arg: given[arg] if arg in given else self._whole(arg, values))
        return values[node]

    def _rows(self, node: fx.Node, block: slice, values: dict[fx.Node, Any], parts: dict[fx.Node, Any]) -> Any:
        """Some rows of a node's value, or all of a value that broadcasts along the rows."""
        if node in parts:
            return parts[node]
        name = op_name(node)
        if node not in self.by_rows:
            part = self._whole(node, values)
            if isinstance(part, Tensor) and part.dim() > 1 and part.shape[-2] != 1:
                part = part[..., block, :]
        elif name == "expand":
            part = self._rows(node.args[0], block, values, parts)
            given = fx.node.map_arg(node.args[1:], lambda size: self._whole(size, values))
            *outer, rows, columns = given[0] if len(given) == 1 else given
            part = part.expand(*outer, -1 if rows == -1 else len(range(rows)[block]), columns)
        elif name == "getitem":
            part = self._whole(node.args[0], values)[tuple(self._rows(i, block, values, parts) for i in node.args[1])]
        else:
            part = call(node, lambda operand: self._rows(operand, block, values, parts))
        parts[node] = part
        return part


def _splits_into_rows(node: fx.Node) -> bool:
    """Whether some rows of the result need only the same rows of the operands, but for a table that is looked up."""
    value, name = example(node), op_name(node)
    if not is_plain(value) or value.dim() < 2 or same(value.shape[-2], 1):
        return False
    if name == "getitem":
        table, indices = example(node.args[0]), node.args[1]
        looks_up = is_plain(table) and isinstance(indices, tuple) and len(indices) == table.dim()
        return looks_up and all(is_plain(index) and index.dtype == torch.int64 for index in map(example, indices))
    return name in ELEMENTWISE or (
        name == "expand" and not node.kwargs and not isinstance(example(node.args[1]), torch.Size)
    )


def _formula(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def _size(formula: Any, sizes: dict[Any, int]) -> int:
    return formula if isinstance(formula, int) else int(formula.xreplace(sizes))


def _tests(value: Tensor, mask: Mask, first_row: int) -> Tensor:
    value = torch.atleast_2d(value)
    value = value[tuple(slice(0, 1 if stride == 0 else None) for stride in value.stride()[:-2])]
    if value.dtype == torch.bool:
        kept = ~value if mask.negated else value
        selects = kept.new_ones(())
    else:
        kept = value == 0
        selects = (kept | (value <= _lowest_kept(value.dtype))).all()
    keeps_all = is_causal = kept.all()
    if mask.is_full:
        is_causal = (kept == kept.new_ones(kept.shape[-2:]).tril_(first_row)).all()
    return torch.stack([is_causal, keeps_all]) & selects
