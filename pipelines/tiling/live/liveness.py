"""Decides which ops of backward can run on the live rows alone. It edits nothing.

Two facts allow it. A gradient is zero in the dead rows, which a linear op keeps so and a sum over rows may ignore. And
a recomputed value is read only in the rows in which it meets such a gradient.

Both hold for one of two sets of rows, which are found when the program runs. OWN are those in which a source, a
gradient that enters the rows from elsewhere, is not zero. SEEN also has every key that one of its queries can see.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from fusecut.dialects import facts
from fusecut.dialects.attention.problem import describe, structure
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.facts.axes import is_linear
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.matmul import is_of_matrices, operations
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.analysis import tangents
from fusecut.pipelines.tiling.live.attention import ROW_DIMS, Attention, Scores, with_seen
from fusecut.pipelines.tiling.live.rows import Rows
from fusecut.pipelines.tiling.region import Step

Place = tuple[Value, tuple[int, ...]]


class Level(IntEnum):
    OWN = 0
    SEEN = 1
    ALL = 2


class Liveness:
    def __init__(self, builder: Builder, tuning: Tuning) -> None:
        self.builder, self.tuning, self.nodes = builder, tuning, [each for each in builder if not each.is_view]
        self.gradients = tangents.dependence(builder.function)
        self.attentions = {node: found for node in self.nodes if (found := Attention.of(node))}
        # The sizes of the rows' axis, as attention has them: the batch and its length. Else only their product.
        self.shape: tuple[Size, ...] = ()
        self.rows = self._rows()
        self.sources: dict[Place, None] = {}
        # The values that are zero outside a set of rows, and those that cannot be made before the sets are known.
        self.zero: dict[Value, Level] = {}
        self.late: set[Value] = set()
        self.masks: dict[tuple, Scores] = {}
        # The attentions whose mask is among those, and the backwards that get zeros in their dead queries.
        self.masked: set[Node] = set()
        self.passed: set[Node] = set()
        # The ops that run on a set of rows, and the first that makes all rows of a gradient live.
        self.levels: dict[Node, Level] = {}
        self.mixer: Node | None = None
        for node in self.nodes:
            self._find_zeros(node)
        early = [*(value for value, _ in self.sources), *(x for each in self.masks.values() for x in each.operands)]
        self.early = graph.producers(value.node for value in early if value.node)
        # Counting the rows makes these. It is cheaper to make the other early values again.
        self.carried = [node for node in self.nodes if node in self.early and facts.kind_of(node) is Kind.LIBRARY]
        self._find_unread_rows()

    def _rows(self) -> Rows:
        """Those of the first attention in backward, or else of the longest matmul."""
        if first := next((each.tangent for each in self.attentions.values() if each.tangent), None):
            self.shape = tuple(first.layout.sizes[dim] for dim in ROW_DIMS)
            seeds = [(each, ROW_DIMS) for x in self.attentions.values() for each in _matrices(x) if self.is_on(each)]
            return Rows(self.builder, expr.product(self.shape), seeds)
        matmuls = [node for node in self.nodes if is_of_matrices(node) and node.args[0] in self.gradients]
        # A weight's gradient has the rows as the terms of its sums, and takes them transposed.
        matmuls = [node for node in matmuls if node.args[0].layout.strides[1] == 1]
        longest = max(matmuls, key=lambda node: expr.example(operations(node)), default=None)
        self.shape = longest.result.layout.sizes[:1] if longest else (0,)
        return Rows(self.builder, self.shape[0], [(longest.result, (0,))] if longest else [])

    def is_on(self, matrix: Value) -> bool:
        """Whether an attention's matrix has these rows."""
        return tuple(matrix.layout.sizes[dim] for dim in ROW_DIMS) == self.shape

    def zero_outside(self, value: Value, dims: Sequence[int]) -> Level:
        """As far as it is known by now."""
        if (value, tuple(dims)) in self.sources:
            return Level.OWN
        return self.zero[value.root] if value.root in self.zero and self.rows.connects(value, dims) else Level.ALL

    def _as_gradient(self, value: Value, dims: Sequence[int]) -> Level:
        """The same, if it becomes a source where it can."""
        if value in self.gradients and self.rows.has_all(value, dims) and value.layout.dtype.is_floating_point:
            if value.root not in self.late:
                return Level.OWN
            if self.zero_outside(value, dims) is Level.ALL:
                self.mixer = self.mixer or value.root.node
        return self.zero_outside(value, dims)

    def _take_sources(self, places: Sequence[Place]) -> None:
        self.sources.update(dict.fromkeys(place for place in places if place[0].root not in self.late))

    def _find_zeros(self, node: Node) -> None:
        is_late = bool(facts.why_not_repeatable(node)) or any(each.root in self.late for each in node.operands)
        if step := self.rows.steps.get(node):
            # A few numbers for each row, such as a loss's gradient, may yet meet a mask.
            is_narrow = expr.example(node.result.layout.numel) <= self.tuning.max_narrow_row * expr.example(
                self.rows.count
            )
            is_late |= (is_late or not is_narrow or step.is_folded) and self._keeps_zeros(step)
        elif (attention := self.attentions.get(node)) and attention.tangent and self.is_on(attention.query):
            is_late |= self._through_attention(attention, attention.tangent)
        elif attention and not attention.tangent:
            self._has_a_mask(attention)
        self.late.update(node.results if is_late else ())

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
        self.passed.add(attention.node)
        self.zero.update(dict.fromkeys(attention.for_queries, level))
        self.zero.update(dict.fromkeys(attention.for_keys if self._has_a_mask(attention) else (), Level.SEEN))
        return True

    def _has_a_mask(self, attention: Attention) -> bool:
        """Whether SEEN has all keys that its queries see here, and may yet lack some."""
        if not self.is_on(attention.query) or not self.is_on(attention.key):
            return False
        scores = attention.scores()
        key = structure(scores.body), *((each.root, each.offset) for each in scores.operands)
        if key not in self.masks:
            makers = graph.producers(each.node for each in scores.operands if each.node)
            if len(self.masks) == self.tuning.max_live_masks or any(x.root in self.late for x in scores.operands):
                return False
            if any(node.target in graph.ROOTS for node in makers) or not _drops_keys(scores):
                return False
            self.masks[key] = scores
        self.masked.add(attention.node)
        return True

    def _find_unread_rows(self) -> None:
        """Gives a level to each op that is no gradient's, and whose other rows nothing reads."""
        read = dict.fromkeys((each.root for each in self.builder.returned), Level.ALL)
        # What some op takes in its full shape.
        whole = set(read)
        for node in (each for each in reversed(self.nodes) if each not in self.carried):
            step, attention = self.rows.steps.get(node), self.attentions.get(node)
            level = self.levels.get(node, max((read.get(each, Level.OWN) for each in node.results), default=Level.ALL))
            if step and (node in self.levels or not step.is_folded):
                needs = {x: level for x in step.axes.operands if self.rows.connects(x, step.dims(x))}
                if self._may_skip(node, level) and (node.target == graph.MATMUL or node.result not in whole):
                    self.levels[node] = level
            else:
                needs = self._read_by_attention(attention, level) if attention else {}
            for operand in node.operands:
                read[operand.root] = max(read.get(operand.root, Level.OWN), needs.get(operand, Level.ALL))
                whole.update([operand.root] if node not in self.levels else [])
        # What follows from the live rows alone stays with them, so that only attention ever meets the others' zeros.
        partial: set[Node | None] = set()
        for node in self.nodes:
            step = self.rows.steps.get(node)
            if step and not step.is_folded and node.result not in self.zero and node not in self.carried:
                level = read.get(node.result, Level.OWN)
                if self._may_skip(node, level) and any(each.root.node in partial for each in node.operands):
                    self.levels[node] = level
                partial.update([node] if node in self.levels else [])

    def _may_skip(self, node: Node, level: Level) -> bool:
        """A gradient's zeros might not suit an op that is not linear, in the rows that fill up a set."""
        return level is not Level.ALL and node.result not in self.late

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
        makers = graph.producers([maker] if maker else [], through=lambda node: node not in self.attentions)
        found = {maker, *(each.root.node for node in makers - self.attentions.keys() for each in node.operands)}
        forwards = [self.attentions[node] for node in found if node and node in self.attentions]
        return [(x.query.root, x.key.root) for x in forwards] == [(backward.query.root, backward.key.root)]


def _matrices(attention: Attention) -> list[Value]:
    others = attention.of_queries, attention.of_keys, attention.for_queries, attention.for_keys
    return [*filter(None, [attention.tangent]), attention.query, attention.key, *(x for each in others for x in each)]


def _drops_keys(scores: Scores) -> bool:
    try:
        return not describe(with_seen(scores)).mask.floor.is_const()
    except Unfusable:
        return False
