"""The one way in which passes edit a function."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

from fusecut.dialects import facts
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Node, Value, remap
from fusecut.dialects.ir.layout import Layout

# The room between the positions of neighbouring ops. When it runs out, they are numbered afresh.
_GAP = 1 << 96


class Builder:
    """Keeps the order of ops and the users of each value known. `function.nodes` is current after the `with` block.

    Among the readers of a value, None stands for the function's caller.
    """

    def __init__(self, function: Graph) -> None:
        self.function = function
        self.users: dict[Value, dict[Node, None]] = {value: {} for value in function.values()}
        for node in function.nodes:
            self._use_operands(node)
        self._link(function.nodes)
        self.returned: dict[Value, list[int]] = {}
        for position, output in enumerate(function.outputs):
            if isinstance(output, Value):
                self.returned.setdefault(output, []).append(position)
        # The ops that may have come to stand before one of their operands.
        self._edited: list[Node] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.function.nodes = self.nodes

    def __iter__(self) -> Iterator[Node]:
        """The ops that are there now, less those that are erased before their turn."""
        return (node for node in self.nodes if node in self._position)

    def __contains__(self, value: Value) -> bool:
        return value in self.users

    @property
    def nodes(self) -> list[Node]:
        return self._between(self._next[None], None)

    def after(self, node: Node) -> Node | None:
        return self._next[node]

    def span(self, nodes: Collection[Node]) -> list[Node]:
        """The ops from the first of these to the last."""
        first, last = (pick(nodes, key=self._position.__getitem__) for pick in (min, max))
        return self._between(first, self._next[last])

    def reads(self, root: Value) -> list[tuple[Node | None, Value]]:
        """Each reader of a value or of a view of it, with what it reads."""
        found: list[tuple[Node | None, Value]] = [(None, root)] if root in self.returned else []
        for user in self.users[root]:
            found += self.reads(user.result) if user.is_view else [(user, root)]
        return found

    def views(self, value: Value) -> list[Node]:
        """Those of a value, each before its own."""
        views = [user for user in self.users.get(value, ()) if user.is_view]
        return [each for view in views for each in (view, *self.views(view.result))]

    def add_argument(self, value: Value) -> Value:
        value.node = None
        self.function.args.append(value)
        self.users.setdefault(value, {})
        return value

    def set_arguments(self, args: Iterable[Value]) -> None:
        self.function.args = list(args)
        self.users.update({arg: {} for arg in self.function.args if arg not in self.users})

    def insert(self, node: Node, before: Node | None) -> Node:
        """Places a new op before another, or last."""
        previous = self._previous[before]
        if (position := self._between_positions(previous, before)) is None:
            self._link(self.nodes)
            return self.insert(node, before)
        self._next[previous] = self._previous[before] = node
        self._previous[node], self._next[node], self._position[node] = previous, before, position
        for result in node.results:
            self.users.setdefault(result, {})
        self._use_operands(node)
        self._edited.append(node)
        return node

    def add(self, before: Node, target: Any, args: Sequence[Any], result: Layout | Value, **attrs: Any) -> Value:
        """Places a new op before `before`, whose source line and inherited attributes it takes."""
        return self.insert(before.derive(target, args, result, **attrs), before).result

    def rewrite(self, node: Node, args: Sequence[Any], target: Any = None) -> None:
        """Gives an op other operands, and perhaps another target. Its results stay."""
        old = set(node.operands)
        node.args, node.target = list(args), target or node.target
        for operand in old.difference(node.operands):
            self.users.get(operand, {}).pop(node, None)
        self._use_operands(node)
        self._edited.append(node)

    def replace(self, old: Value, new: Any, readers: Iterable[Node | None] | None = None) -> None:
        """Makes some readers of `old`, by default all, read `new`."""
        for reader in [None, *self.users[old]] if readers is None else readers:
            if reader is not None:
                self.rewrite(reader, remap(reader.args, {old: new}))
                continue
            for position in list(self.returned.get(old, ())):
                self.set_result(position, new)

    def set_result(self, position: int, new: Any) -> None:
        if isinstance(old := self.function.outputs[position], Value):
            self.returned[old].remove(position)
            if not self.returned[old]:
                del self.returned[old]
        self.function.outputs[position] = new
        if isinstance(new, Value):
            self.returned.setdefault(new, []).append(position)

    def keep_only(self, results: Sequence[Value]) -> None:
        """Makes the function compute these and nothing else, whatever effects its other ops have."""
        self.function.outputs = list(results)
        self.returned = {value: [n for n, each in enumerate(results) if each is value] for value in results}
        needed = graph.producers(each.node for each in results if each.node)
        for node in (each for each in reversed(self.nodes) if each not in needed):
            self.erase(node)

    def expand(self, old: Node, new: Iterable[Node]) -> None:
        """Puts ops in the place of one, whose results they have taken over or which nothing reads any more."""
        for node in new:
            self.insert(node, old)
        self.erase(old)

    def erase(self, node: Node) -> None:
        previous, following = self._previous.pop(node), self._next.pop(node)
        self._next[previous], self._previous[following] = following, previous
        del self._position[node]
        for operand in node.operands:
            self.users.get(operand, {}).pop(node, None)
        for result in node.results:
            if result.node is node:
                del self.users[result]

    def erase_if_unused(self, first: Node | None) -> None:
        """Erases an op that nothing needs, and then those that only it needed."""
        stack = [first]
        while stack:
            node = stack.pop()
            if node is not None and node in self._position and self._is_dead(node):
                self.erase(node)
                stack += [operand.node for operand in node.operands]

    def remove_dead(self) -> None:
        for node in reversed(self.nodes):
            self.erase_if_unused(node)

    def reorder(self, nodes: Sequence[Node]) -> None:
        """Puts the same ops in another order."""
        assert len(nodes) == len(self._position), "an op is missing from the new order"
        self._link(nodes)

    def restore_order(self) -> None:
        """Delays each op that the edits since the last call have left ahead of one of its operands."""
        edited, self._edited = [node for node in self._edited if node in self._position], []
        pairs = [(user, operand.node) for user in edited for operand in user.operands if operand.node]
        early = [node for pair in pairs if self._position[pair[0]] < self._position[pair[1]] for node in pair]
        if early:
            span = self.span(early)
            self._chain([self._previous[span[0]], *self._sorted(span), self._next[span[-1]]], span)

    def _sorted(self, nodes: list[Node]) -> list[Node]:
        number = {node: position for position, node in enumerate(nodes)}
        missing = [len({operand for operand in node.operands if operand.node in number}) for node in nodes]
        ready = [position for position, count in enumerate(missing) if count == 0]
        ordered = []
        while ready:
            ordered.append(node := nodes[heapq.heappop(ready)])
            for user in (user for result in node.results for user in self.users[result] if user in number):
                missing[number[user]] -= 1
                if missing[number[user]] == 0:
                    heapq.heappush(ready, number[user])
        assert len(ordered) == len(nodes), "an edit made a cycle"
        return ordered

    def _is_dead(self, node: Node) -> bool:
        must_run = facts.has_effect(node) and node.target != graph.RNG_STATE
        return not must_run and not any(self.users[result] or result in self.returned for result in node.results)

    def _use_operands(self, node: Node) -> None:
        for operand in node.operands:
            self.users[operand][node] = None

    def _between(self, first: Node | None, stop: Node | None) -> list[Node]:
        found = []
        while first is not stop and first is not None:
            found.append(first)
            first = self._next[first]
        return found

    def _between_positions(self, previous: Node | None, following: Node | None) -> int | None:
        """None if there is no room. Ops are mostly added one after another, so each takes little of the gap."""
        low = 0 if previous is None else self._position[previous]
        if following is None:
            return low + _GAP
        room = self._position[following] - low
        return low + max(room >> 8, 1) if room > 1 else None

    def _link(self, nodes: Sequence[Node]) -> None:
        """The ops form a ring, which None closes."""
        ring: list[Node | None] = [None, *nodes, None]
        self._next, self._previous = dict(pairwise(ring)), dict(zip(ring[1:], ring))
        self._position = {node: _GAP * number for number, node in enumerate(nodes, 1)}

    def _chain(self, ring: list[Any], old: list[Node]) -> None:
        """Puts the inner ops of `ring` in the places of `old`."""
        self._position.update(zip(ring[1:-1], [self._position[node] for node in old]))
        self._next.update(pairwise(ring))
        self._previous.update(zip(ring[1:], ring))
