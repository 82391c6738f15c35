"""Decides which ops can run on the live rows of one space alone. It edits nothing.

Two facts allow it. A gradient is zero in the dead rows, which a linear op keeps so and a sum over rows may ignore. And
any other value is read only in the rows in which it meets such a gradient, or passes a gate.

Both hold for one of two sets of rows, which are found when the program runs. OWN are the rows of the sources: the
gradients that enter the space from elsewhere, and the gates through which values leave it. SEEN also has every key
that one of those can see.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.facts.axes import is_linear
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.live_rows import LIVE_ROWS
from fusecut.dialects.matmul import is_of_matrices, operations
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.tiling.live.attention import ROW_DIMS, Attention, Scores
from fusecut.pipelines.tiling.live.flags import Flags, Nonzero
from fusecut.pipelines.tiling.live.gates import Gates
from fusecut.pipelines.tiling.live.rows import Rows, dims_with
from fusecut.pipelines.tiling.region import Step

Place = tuple[Value, tuple[int, ...]]


class Level(IntEnum):
    OWN = 0
    SEEN = 1
    ALL = 2


class Space(NamedTuple):
    """Rows that hang together: those of some matmuls, or of all attention with this batch and length."""

    shape: tuple[Size, ...]
    matmuls: Sequence[Node] = ()

    @property
    def count(self) -> Size:  # type: ignore[override]
        return expr.product(self.shape)


def _attentions(builder: Builder) -> dict[Node, Attention]:
    return {node: found for node in builder if (found := Attention.of(node))}


def spaces_of(builder: Builder) -> list[Space]:
    """From the function's results inwards, as a decoder's come before its encoder's."""
    attentions = list(_attentions(builder).values())
    if attentions := [each for each in attentions if each.tangent] or attentions[::-1]:
        return list(dict.fromkeys(Space(tuple(x.query.layout.sizes[dim] for dim in ROW_DIMS)) for x in attentions))
    # A weight's gradient has the rows as the terms of its sums, and takes them transposed.
    matmuls = [node for node in builder if is_of_matrices(node) and node.args[0].layout.strides[1] == 1]
    matmuls = [node for node in matmuls if not any(name.startswith("slive") for name in node.symbols)]
    longest = max(matmuls, key=lambda node: expr.example(operations(node)), default=None)
    return [Space(longest.result.layout.sizes[:1], (longest,))] if longest else []


class Liveness:
    def __init__(self, builder: Builder, space: Space, tuning: Tuning, is_backward: bool) -> None:
        """A backward alone may look at its gradients to find their rows. Other functions have only their data."""
        self.builder, self.tuning, self.nodes = builder, tuning, [each for each in builder if not each.is_view]
        self.shape, self.is_backward = space.shape, is_backward
        self.gradients = tangents.dependence(replace(builder.function, nodes=list(builder)))
        self.attentions = _attentions(builder)
        self.gates = Gates(builder, self.attentions, tuning)
        seeds: list[Place] = [(node.result, (0,)) for node in space.matmuls if node.result in builder]
        seeds += [(each, ROW_DIMS) for x in self.attentions.values() for each in _matrices(x) if self.is_on(each)]
        self.rows = Rows(builder, space.count, seeds)
        self.sources: dict[Flags, None] = {}
        self.entries: set[Place] = set()
        # The values that are zero outside a set of rows, all that follow from those, and all that need the sets.
        self.zero: dict[Value, Level] = {}
        self.following: set[Value] = set()
        self.late: set[Value] = set()
        self.masks: dict[Scores, None] = {}
        # The attentions whose mask is among those, and the backwards that get zeros outside a set of queries.
        self.masked: set[Node] = set()
        self.passed: dict[Node, Level] = {}
        # The ops that run on a set of rows, and the first that makes all rows of a gradient live.
        self.levels: dict[Node, Level] = {}
        self.mixer: Node | None = None
        for node in self.nodes:
            self._find_zeros(node)
        looked_at = [value for value, _ in self.entries if self._can_look_at(value)]
        looked_at += [each for mask in self.masks for each in mask.operands]
        needed = graph.producers(value.node for value in looked_at if value.node)
        # Counting the rows makes these whole.
        self.counted = dict.fromkeys(x for x in self.nodes if x in needed and facts.kind_of(x) is Kind.LIBRARY)
        self._find_unread_rows()

    def is_on(self, matrix: Value) -> bool:
        """Whether an attention's matrix has these rows."""
        return tuple(matrix.layout.sizes[dim] for dim in ROW_DIMS) == self.shape

    def zero_outside(self, value: Value, dims: Sequence[int]) -> Level:
        """As far as it is known by now."""
        if (value, tuple(dims)) in self.entries:
            return Level.OWN
        return self.zero[value.root] if value.root in self.zero and self.rows.connects(value, dims) else Level.ALL

    def _can_look_at(self, gradient: Value) -> bool:
        return self.is_backward and gradient.root not in self.late

    def _source(self, value: Value, dims: tuple[int, ...]) -> Flags:
        """The rows of a gradient of which nothing is known yet."""
        is_ours = value in self.gradients and self.rows.has_all(value, dims) and value.layout.dtype.is_floating_point
        if not is_ours or self.zero_outside(value, dims) is not Level.ALL:
            return True
        if value.root in self.following:
            self.mixer = self.mixer or value.root.node
            return True
        return Nonzero(value, dims) if self._can_look_at(value) else self.gates.support(value, dims)

    def _as_gradient(self, value: Value, dims: tuple[int, ...]) -> Level:
        """`zero_outside`, if it becomes a source where it can."""
        return self.zero_outside(value, dims) if self._source(value, dims) is True else Level.OWN

    def _take_sources(self, places: Sequence[Place]) -> None:
        found = {place: flags for place in places if (flags := self._source(*place)) is not True}
        self.sources.update(dict.fromkeys(found.values()))
        self.entries.update(found)

    def _find_zeros(self, node: Node) -> None:
        roots = [each.root for each in node.operands]
        follows = not self.following.isdisjoint(roots)
        if step := self.rows.steps.get(node):
            # A few numbers for each row, such as a loss's gradient, may yet meet a mask.
            width = expr.example(node.result.layout.numel) // expr.example(self.rows.count)
            follows |= (follows or width > self.tuning.max_narrow_row or step.is_folded) and self._keeps_zeros(step)
        elif (attention := self.attentions.get(node)) and attention.tangent and self.is_on(attention.query):
            follows |= self._through_attention(attention, attention.tangent)
        elif attention and not attention.tangent:
            self._has_a_mask(attention)
        self.following.update(node.results if follows else ())
        if follows or node.target == LIVE_ROWS or facts.why_not_repeatable(node) or not self.late.isdisjoint(roots):
            self.late.update(node.results)

    def _keeps_zeros(self, step: Step) -> bool:
        places = [(each, tuple(step.dims(each))) for each in step.axes.operands]
        levels = {place: level for place in places if (level := self._as_gradient(*place)) is not Level.ALL}
        node, varying = step.node, [value for value, _ in levels]
        is_a_sum = step.is_folded and node.target == graph.MATMUL and any(each in varying for each in node.args[:2])
        if not levels or not (is_a_sum or is_linear(node, varying)):
            return False
        self._take_sources(list(levels))
        self.levels[node] = max(levels.values())
        self.zero.update({} if step.is_folded else {node.result: self.levels[node]})
        return True

    def _through_attention(self, attention: Attention, tangent: Value) -> bool:
        places: list[Place] = [(tangent, ROW_DIMS)]
        if attention.node.body:
            if (mean := attention.mean_tangent) is None:
                return False
            places.append((mean, (1, 3)))
        if (level := max(self._as_gradient(*place) for place in places)) is Level.ALL:
            return False
        self._take_sources(places)
        self.passed[attention.node] = level
        self.zero.update(dict.fromkeys(attention.for_queries, level))
        self.zero.update(dict.fromkeys(attention.for_keys if self._has_a_mask(attention) else (), Level.SEEN))
        return True

    def _has_a_mask(self, attention: Attention) -> bool:
        """Whether SEEN has all keys that its queries see here, and may yet lack some."""
        if not self.is_on(attention.query) or not self.is_on(attention.key):
            return False
        if not (scores := self.gates.mask_of(attention)):
            return False
        if scores not in self.masks and len(self.masks) == self.tuning.max_live_masks:
            return False
        self.masks[scores] = None
        self.masked.add(attention.node)
        return True

    def _find_unread_rows(self) -> None:
        """Gives a level to each op that is no gradient's, and whose other rows nothing reads."""
        read = dict.fromkeys((each.root for each in self.builder.returned), Level.ALL)
        # What some op takes in its full shape.
        whole = set(read)
        exits: dict[Value, list[Flags]] = {}
        for node in (each for each in reversed(self.nodes) if each not in self.counted):
            step, attention = self.rows.steps.get(node), self.attentions.get(node)
            results = [*attention.for_queries, attention.statistics] if attention else node.results  # no seeds
            level = self.levels.get(node, max((read.get(x, Level.OWN) for x in results if x), default=Level.ALL))
            if step and (node in self.levels or not step.is_folded):
                needs = {x: level for x in step.axes.operands if self.rows.connects(x, step.dims(x))}
                if self._may_skip(node, level) and (node.target == graph.MATMUL or node.result not in whole):
                    self.levels[node] = level
            else:
                needs = self._read_by_attention(attention, level) if attention else {}
            for operand in node.operands:
                root, need = operand.root, needs.get(operand, Level.ALL)
                if (
                    need is Level.ALL
                    and read.get(root) is not Level.ALL
                    and (flags := self._exit(node, operand)) is not True
                ):
                    need = Level.OWN
                    exits.setdefault(root, []).append(flags)
                read[root] = max(read.get(root, Level.OWN), need)
                whole.update([root] if node not in self.levels else [])
        self.sources |= {each: None for root, found in exits.items() if read[root] is not Level.ALL for each in found}
        # What follows from the live rows alone stays with them, so that only attention ever meets the others' zeros.
        partial: set[Value] = set()
        for node in self.nodes:
            step, follows = self.rows.steps.get(node), any(each.root in partial for each in node.operands)
            if step and not step.is_folded and node.result not in self.zero and node not in self.counted:
                if follows and self._may_skip(node, level := read.get(node.result, Level.OWN)):
                    self.levels[node] = level
                partial.update([node.result] if node in self.levels else [])
            elif follows and (attention := self.attentions.get(node)) and not attention.tangent:
                partial.update(attention.for_queries)

    def _exit(self, reader: Node, view: Value) -> Flags:
        """The rows of an activation that an op reads which itself runs on all."""
        root = view.root
        if root not in self.rows.runs or root in self.gates.early or root in self.gradients or not root.node:
            return True
        if (attention := self.attentions.get(reader)) and self.is_on(attention.query):
            return True
        return self.gates.demand(reader, view, dims_with(root.layout, self.rows.runs[root]) or ())

    def _may_skip(self, node: Node, level: Level) -> bool:
        """A gradient's zeros might not suit an op that is not linear, in the rows that fill up a set."""
        return level is not Level.ALL and node.result not in self.following

    def _read_by_attention(self, attention: Attention, level: Level) -> dict[Value, Level]:
        """Dead queries and keys may be zeros, if forward has run again on the same, so that weights stay below 1."""
        needs, statistics = dict[Value, Level](), attention.statistics
        if attention.tangent and statistics:
            is_whole = not attention.node.body or self.rows.connects(statistics, (1, 3))
            if attention.node not in self.passed or not is_whole or not self._is_rerun(attention):
                return {}
            needs[statistics] = Level.SEEN
        elif level is Level.ALL or not self.is_on(attention.query):
            return {}
        matrices = [attention.query, *attention.of_queries]
        matrices += [attention.key, *attention.of_keys] if attention.node in self.masked else []
        return needs | {each: Level.SEEN for each in matrices if self.rows.connects(each, ROW_DIMS)}

    def _is_rerun(self, backward: Attention) -> bool:
        maker = (peaks := backward.peaks) and peaks.root.node
        makers = graph.producers(
            [maker] if maker and maker not in self.attentions else [], through=lambda node: node not in self.attentions
        )
        found = {maker, *(each.root.node for node in makers - self.attentions.keys() for each in node.operands)}
        forwards = [self.attentions[node] for node in found if node and node in self.attentions]
        return [(x.query.root, x.key.root) for x in forwards] == [(backward.query.root, backward.key.root)]


def _matrices(attention: Attention) -> list[Value]:
    others = attention.of_queries, attention.of_keys, attention.for_queries, attention.for_keys
    return [*filter(None, [attention.tangent]), attention.query, attention.key, *(x for each in others for x in each)]
