"""Finds the stretches of Dynamo's graph that repeat: the same ops, wired alike, on tensors of the same layouts.

Each op gets a number that is equal for equal ops. The graph is cut before every op with one number, and the number is
chosen whose pieces repeat most and hand on the fewest values. That is repeated on what is left.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx

from fusecut.frontend.cache.fingerprint import Fingerprint
from fusecut.frontend.graphs import modes
from fusecut.frontend.graphs.dynamo_graph import bodies_of, example, hint, is_plain, same, with_bodies
from fusecut.frontend.graphs.effects import Effects, known_writes
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.torch_api.patches import HOPS
from fusecut.frontend.torch_api.tensors import tree_leaves

# In ops of Dynamo's graph: the least worth tracing apart, and the cost of that, of each call, and of each result.
_MIN_OPS, _TRACE_COST, _CALL_COST, _RESULT_COST = 16, 60, 4, 2
_MAX_ANCHORS, _MAX_ROUNDS = 256, 4
_INLINED_BY_TRACING = (HOPS.tag_activation_checkpoint, HOPS.autograd_function_apply)


def described(value: Any) -> Any:
    """Equal for examples that trace alike."""
    if isinstance(value, torch.Tensor):
        return str((value.shape, value.stride(), value.storage_offset())), value.dtype, value.device
    return tuple(map(described, value)) if isinstance(value, tuple | list) else str(value)


@dataclass(eq=False)
class Stretch:
    nodes: Sequence[fx.Node]
    mode: modes.Mode

    @cached_property
    def uses(self) -> dict[tuple[fx.Node, fx.Node], int]:
        """For each op and its operand from outside: the position of that operand among the inputs.

        An operand that also gets gradients from outside is an input for each of its uses, last use first. So its
        gradients are added in eager's order.
        """
        inside, found = set(self.nodes), dict[Any, int]()

        def position(user: fx.Node, node: fx.Node) -> int:
            is_shared = getattr(example(node), "requires_grad", False) and not inside.issuperset(node.users)
            return found.setdefault((user, node) if is_shared else node, len(found))

        pairs = ((user, node) for user in reversed(self.nodes) for node in user.all_input_nodes)
        return {pair: position(*pair) for pair in pairs if pair[1] not in inside and pair[1].op != "get_attr"}

    @cached_property
    def inputs(self) -> list[fx.Node]:
        return list({position: node for (_, node), position in self.uses.items()}.values())

    @cached_property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]

    def wiring(self) -> tuple:
        numbers = {node: ~number for number, node in enumerate(self.nodes)}
        operands = [self.uses.get((node, each), numbers.get(each)) for node in self.nodes for each in _operands(node)]
        inputs = ((described(each), getattr(each, "requires_grad", None)) for each in map(example, self.inputs))
        return tuple(operands), tuple(inputs), tuple(numbers[node] for node in self.outputs)


def _operands(node: fx.Node) -> list[fx.Node]:
    """In order, and as often as they occur."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def repeated(gm: fx.GraphModule) -> list[list[Stretch]]:
    """The stretches of each kind. None overlaps another."""
    return _Finder(gm).run() if sum(len(each.graph.nodes) for each in with_bodies(gm)) > _TRACE_COST else []


def _is_ours(node: fx.Node) -> bool:
    """The functions that rewrites add write nothing."""
    return str(getattr(node.target, "__module__", "")).startswith("fusecut.")


def _may_write(writer: fx.Node) -> bool:
    if not (bodies := bodies_of(writer)):
        return not _is_ours(writer)
    for body in bodies:
        effects = Effects(body.graph)
        found = (each for arg in body.graph.find_nodes(op="placeholder") for each in effects.writers(arg))
        if not effects.knows_all or any(map(_may_write, found)):
            return True
    return False


def _is_repeatable(node: fx.Node) -> bool:
    """Whether tracing the op a second time, on equal examples, would give an equal trace and do nothing else."""
    if bodies := bodies_of(node):
        calls = (each for body in bodies for each in body.graph.nodes if each.op.startswith("call"))
        return node.target in _INLINED_BY_TRACING and all(map(_is_repeatable, calls))
    for value in tree_leaves(example(node)):
        if isinstance(value, torch.SymFloat) or (value is not None and hint(value) is None):
            return False
        if isinstance(value, torch.Tensor) and not is_plain(value):
            return False
    return known_writes(node) is not None or _is_ours(node) or modes.is_known(node)


class _InThisProcess(Fingerprint):
    def unseen(self, thing: Any) -> None:
        self.text(id(thing))


def _identity(thing: Any) -> Any:
    """Each layer has subgraphs and closures of its own."""
    if not isinstance(thing, fx.GraphModule) and not (isinstance(thing, types.FunctionType) and thing.__closure__):
        return thing
    (made := _InThisProcess()).add(thing)
    return made.digest()


def _literal(arg: Any) -> Any:
    if isinstance(arg, fx.Node):
        return _attribute(arg) if arg.op == "get_attr" else None
    if isinstance(arg, tuple | list | dict):
        return type(arg), *map(_literal, arg.items() if isinstance(arg, dict) else arg)
    if isinstance(arg, slice):
        return slice, *map(_literal, (arg.start, arg.stop, arg.step))
    return (type(arg), repr(arg)) if isinstance(arg, int | float | complex | None) else arg if arg.__hash__ else id(arg)


def _attribute(node: fx.Node) -> Any:
    found = getattr(node.graph.owning_module, node.target, None)
    return _identity(found) if isinstance(found, fx.GraphModule) else object()


class _Finder:
    def __init__(self, gm: fx.GraphModule) -> None:
        self.ops = [node for node in gm.graph.nodes if node.op.startswith("call")]
        self.effects, self.may_write = Effects(gm.graph), cache(_may_write)
        self.modes = list(modes.before_each(self.ops, set(self.effects.switches)))
        # The ops before each position, with those in their bodies.
        sizes = (1 + sum(len(body.graph.nodes) for body in bodies_of(node)) for node in self.ops)
        self.before = list(accumulate(sizes, initial=0))
        numbers: dict[Any, int] = {}
        self.numbers = [numbers.setdefault(self.token(*each), len(numbers)) for each in zip(self.ops, self.modes)]

    def token(self, node: fx.Node, mode: modes.Mode | None) -> Any:
        if mode is None or not _is_repeatable(node):
            return node
        call = _identity(node.target), _literal(node.args), _literal(node.kwargs), _literal(node.meta.get("custom"))
        return *call, described(example(node)), source_of(node.stack_trace), mode

    def run(self) -> list[list[Stretch]]:
        kinds: list[list[Stretch]] = []
        for _ in range(_MAX_ROUNDS if self.effects.knows_all else 0):
            places = defaultdict(list)
            for position, number in enumerate(self.numbers):
                places[number].append(position)
            anchors = sorted((each for each in places.values() if len(each) > 1), key=len, reverse=True)
            best = max(map(self.pieces, anchors[:_MAX_ANCHORS]), key=self.gain, default=[])
            if not best:
                break
            for spans in best:
                kinds += self.kinds(spans)
                for span in spans:
                    self.numbers[span.start : span.stop] = [-1 - position for position in span]
        return kinds

    def stretch(self, span: range) -> Stretch:
        mode = self.modes[span.start]
        assert mode is not None
        return Stretch(self.ops[span.start : span.stop], mode)

    def pieces(self, places: list[int]) -> list[list[range]]:
        """The equal pieces between these places that are worth tracing apart."""
        cuts = places[:1]
        for place in places:
            cuts += [place] * (self.before[place] - self.before[cuts[-1]] >= _MIN_OPS)
        equal: dict[tuple, list[range]] = defaultdict(list)
        for start, stop in pairwise(cuts):
            equal[tuple(self.numbers[start:stop])].append(range(start, stop))
        # Nothing marks the end of the last piece.
        last = next((key for key in equal if tuple(self.numbers[cuts[-1] : cuts[-1] + len(key)]) == key), None)
        if last:
            equal[last].append(range(cuts[-1], cuts[-1] + len(last)))
        return [spans for spans in equal.values() if len(spans) > 1 and self.gain([spans]) > 0]

    def gain(self, kinds: Iterable[list[range]]) -> int:
        total = 0
        for spans in kinds:
            stretch = self.stretch(middle := spans[len(spans) // 2])
            size = self.before[middle.stop] - self.before[middle.start]
            saved = (len(spans) - 1) * size - len(spans) * (_CALL_COST + _RESULT_COST * len(stretch.outputs))
            total += saved - _TRACE_COST if saved > _TRACE_COST and self.is_apart(stretch, middle) else 0
        return total

    def kinds(self, spans: list[range]) -> Iterator[list[Stretch]]:
        equal = defaultdict(list)
        for span in spans:
            if self.is_apart(stretch := self.stretch(span), span):
                equal[stretch.wiring()].append(stretch)
        return (each for each in equal.values() if len(each) > 1)

    def is_apart(self, stretch: Stretch, span: range) -> bool:
        """Whether it acts as a function: its results are new tensors, and nothing changes them or its operands."""
        tensors = [node for node in stretch.inputs if not isinstance(example(node), torch.SymInt)]
        values = [example(node) for node in (*tensors, *stretch.outputs)]
        if not stretch.outputs or self.modes[span.stop] != stretch.mode or not all(map(_can_cross, values)):
            return False
        given = self.effects.storages(tensors)
        if len(self.effects.storages(stretch.outputs) - given) != len(stretch.outputs):
            return False
        position = self.effects.position
        for nodes, since in ((tensors, position[stretch.nodes[0]]), (stretch.outputs, position[stretch.nodes[-1]] + 1)):
            writers = (writer for node in nodes for writer in self.effects.writers(node))
            if any(position[writer] >= since and self.may_write(writer) for writer in writers):
                return False
        return True


def _can_cross(value: Any) -> bool:
    is_dense = is_plain(value) and storage_of(value) is not None and not (value.is_conj() or value.is_neg())
    return is_dense and same(value.storage_offset(), 0)
