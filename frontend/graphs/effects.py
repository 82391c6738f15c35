"""What the ops of Dynamo's graph may do beside computing a result: write a tensor, or switch a mode such as autocast.

Version counters cannot tell, since many writes leave them alone. So an op is taken to write every tensor that it is
given unless it is known not to, and a write reaches every node whose example shares the storage.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.graphs.dynamo_graph import SAME_STORAGE, bodies_of, example, op_name
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.torch_api.tensors import (
    OpOverload,
    OpOverloadPacket,
    get_unwrapped,
    is_functorch_wrapped_tensor,
    tree_leaves,
)

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
IN_PLACE_OPERATORS = frozenset(form.format(name) for name in _ARITHMETIC for form in ("i{}", "__i{}__"))
_WRITE_THE_FIRST = IN_PLACE_OPERATORS | {"setitem", "__setitem__"}
_PURE_OPERATORS = frozenset(
    ["and_", "or_", "not_", "is_", "__invert__", "__getitem__", "__eq__", "__ne__"]
    + [form.format(name) for name in _ARITHMETIC for form in ("__{}__", "__r{}__")]
)
# They update running statistics, which neither their names nor their schemas say.
NORMS_WITH_STATISTICS = frozenset(
    """batch_norm instance_norm native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats
    batch_norm_gather_stats batch_norm_gather_stats_with_counts""".split()  # noqa: SIM905
)
# They hand a tensor, or its gradient, to code that the graph does not show.
_LET_OUT = frozenset(["backward", "register_hook", "retain_grad", "numpy", "data_ptr", "untyped_storage", "storage"])


def known_writes(node: fx.Node) -> list[fx.Node] | None:
    """The operands that an op writes. None if that is not known."""
    if node.op in ("placeholder", "get_attr", "output") or node.target is getattr:
        return []
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        packet = getattr(node.target, "overloadpacket", node.target)
        return None if _may_mutate(packet, with_out=True) or packet.__name__ in NORMS_WITH_STATISTICS else []
    if bodies := bodies_of(node):
        return None if any(Effects(body.graph).writes_an_argument for body in bodies) else []
    name = op_name(node)
    if not name or name in NORMS_WITH_STATISTICS or name in _LET_OUT:
        return None
    if name in _PURE_OPERATORS:
        return []
    is_public = not name.startswith("_")
    if name in _WRITE_THE_FIRST or (is_public and name.endswith("_")) or setting(node, "inplace"):
        return [node.args[0]] if node.args and isinstance(node.args[0], fx.Node) and name != "set_" else None
    is_pure = is_public and not _may_mutate(getattr(torch.ops.aten, name, None), with_out=False)
    return [] if is_pure and setting(node, "max_norm") is None else None


def setting(node: fx.Node, name: str) -> Any:
    """The argument that a Python function was given under this name, by position or keyword, if any."""
    position = _parameters(node.target).get(name, len(node.args))
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


@cache
def _parameters(target: Any) -> dict[str, int]:
    names = inspect.signature(target).parameters if inspect.isfunction(target) else ()
    return {name: position for position, name in enumerate(names)}


@cache
def _may_mutate(packet: Any, with_out: bool) -> bool:
    schemas = [getattr(packet, name)._schema for name in packet.overloads()] if hasattr(packet, "overloads") else []
    written = (arg for schema in schemas for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write)
    return any(with_out or (not arg.is_out and isinstance(arg.type, torch.TensorType)) for arg in written)


class Effects:
    """It describes the graph as it was. Nodes that are added later count as unwritten, unless they are views."""

    def __init__(self, graph: fx.Graph) -> None:
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self._same: dict[Any, Any] = {}
        for node in graph.nodes:
            for twin in node.meta.get(SAME_STORAGE, ()):
                self._join(storage_of(twin), storage_of(example(node)))
        self._writers: dict[Any, list[fx.Node]] = {}
        # The ops that may switch a mode, and for each node how many of them precede it.
        self.switches: list[fx.Node] = []
        self._stretch: dict[fx.Node, int] = {}
        # False if something is written whose storage is not known.
        self.knows_all = True
        for node in graph.nodes:
            written = known_writes(node)
            if written is None and not _tensors([node, *node.all_input_nodes]):
                self.switches.append(node)
            self._stretch[node] = len(self.switches)
            for operand in node.all_input_nodes if written is None else written:
                self._note_write(node, operand)
        self._returned = self.storages(graph.output_node().all_input_nodes)
        self.writes_an_argument = any(map(self.is_written, graph.find_nodes(op="placeholder")))

    def _note_write(self, writer: fx.Node, operand: fx.Node) -> None:
        is_described = "example_value" in operand.meta or operand.op == "get_attr" or not operand.all_input_nodes
        self.knows_all &= is_described or operand in self.switches
        for storage in self.storages([operand]):
            self._writers.setdefault(storage, []).append(writer)

    def _join(self, first: Any, second: Any) -> None:
        first, second = self._find(first), self._find(second)
        if first != second:
            self._same[first] = second

    def _find(self, storage: Any) -> Any:
        while storage in self._same:
            storage = self._same[storage]
        return storage

    def storages(self, nodes: Iterable[fx.Node]) -> set[Any]:
        return {self._find(storage_of(tensor)) for tensor in _tensors(nodes)} - {None}

    def writers(self, node: fx.Node) -> list[fx.Node]:
        return [writer for storage in self.storages([node]) for writer in self._writers.get(storage, ())]

    def is_written(self, node: fx.Node) -> bool:
        """Whether any op may write the node's storage, so that its value depends on when it is read."""
        return not self.knows_all or bool(self.writers(node))

    def is_written_between(self, node: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        start, stop = self.position[first], self.position[last]
        return not self.knows_all or any(start < self.position[writer] < stop for writer in self.writers(node))

    def is_returned(self, node: fx.Node) -> bool:
        """Whether the caller gets the node's storage, and so may write it or tell it from another."""
        return not self._returned.isdisjoint(self.storages([node]))

    def stretch(self, node: fx.Node) -> int:
        """Equal for two ops only if they run in the same modes."""
        return self._stretch[node]

    def in_one_mode(self, nodes: Iterable[fx.Node]) -> bool:
        return len(set(map(self.stretch, nodes))) <= 1


def _tensors(nodes: Iterable[fx.Node]) -> list[Tensor]:
    """The examples of these nodes, and the tensors inside any subclass among them."""
    found = [leaf for node in nodes for leaf in tree_leaves(example(node)) if isinstance(leaf, Tensor)]
    for tensor in found:
        if is_functorch_wrapped_tensor(tensor):
            found.append(get_unwrapped(tensor))
        elif hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            found += [each for each in inner if isinstance(each, Tensor)]
    return [tensor for tensor in found if not is_functorch_wrapped_tensor(tensor)]
