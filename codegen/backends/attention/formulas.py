"""Evaluates the score function and its gradient for the elements of a tile that one thread holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from fusecut.codegen.backends.attention.block import Block, Tile
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.emitter import Emitter
from fusecut.codegen.tiles.accumulator import Mapped, distance_of, half_of
from fusecut.dialects.attention.ops import TILE
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.attention.scores import AXES, GRADIENT, SCORE, axes_of, split_factor, streamlined
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Store
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term
from fusecut.dialects.target import Target

# A fused multiply-add prepares a weight from a score that is not rounded, less a peak that is. They differ by up to
# half a unit in the last place, which here is 2⁻¹³ of the weight. From 2³⁰ on, the weight would overflow.
_MODERATE = 2048.0
# The adjacent columns that four threads hold.
_RUN = 8


class Formula(NamedTuple):
    score: Term
    # If the score is `score` times this. One fused multiply-add then prepares its weight, provided that it is moderate.
    factor: float | None
    gradient: Term | None


class Formulas:
    """Those for full tiles and for partial ones. The gradient's constant factor is left for the final sums."""

    def __init__(self, problem: Problem, target: Target) -> None:
        gradient, self.gradient_factor = split_factor(problem.gradient) if problem.gradient else (None, 1.0)
        self.partial = Formula(problem.score, None, gradient)
        score, factor = split_factor(whole := streamlined(problem.score, problem.mask.assumed))
        gradient = gradient and streamlined(gradient, problem.mask.assumed)
        is_plain = 0 < factor <= _MODERATE and (score is SCORE or score.op == "tanh")
        self.full = Formula(score, factor, gradient) if is_plain else Formula(whole, None, gradient)
        # Whether a full tile may hold scores that are not moderate, and so has to be treated as a partial one.
        self.is_unbounded = is_plain and score is SCORE
        loads = (term for term in terms.reachable([self.full.score]) if term.op == "load" and not term.args)
        dense = [term for term in loads if axes_of(term) >= set(AXES[2:])]
        self.dense_bias = dense[0] if len(dense) == 1 else None
        self.stores = tuple(
            Store(x, combine="add" if x.data.buffer in problem.summed else None) for x in problem.stores
        )
        used = [term for formula in (self.partial, self.full) for term in (formula.score, formula.gradient) if term]
        roots = (*(Store(terms.make("use", term.dtype, (term,))) for term in used), *self.stores)
        self.body = Body(dict(zip(AXES, problem.sizes)), {}, roots, problem.buffers, problem.device, target)


def are_moderate(block: Block, values: Sequence[Val], factor: float = 1) -> Val:
    """Whether these scores of each thread in the warp are, once they are multiplied by `factor`."""
    b = block.builder
    largest = reduce(block.cores.larger, [*values, *(b.arith("negf", value) for value in values)])
    return b.compare("eq", block.cores.ballot(b.compare("ugt", largest, _MODERATE / factor)), 0)


def prefetch(block: Block, formulas: Formulas, tile: Tile) -> None:
    """Starts the loads of a bias for each score, so that they are under way while the tile is multiplied."""
    if formulas.dense_bias:
        emitter = Emitter(block.cores, formulas.body)
        for element in range(TILE // 2):
            emitter.value(formulas.dense_bias, _point(block, tile, element, block.is_ragged)[0])


def _point(block: Block, tile: Tile, element: int, is_ragged: bool) -> tuple[dict[str, Size], Val]:
    """Where one of a thread's elements lies, within the matrix, and a column that lies outside if its own does."""
    b, step, row = block.builder, distance_of(element), block.safe_row(half_of(element))
    word = b.arith("addi", start := b.arith("addi", tile.first, block.column), step)
    if not is_ragged:
        column = block.position(start) + step
    elif (runs := expr.exact_div(block.column_count, _RUN)) is None:
        column = block.position(word, block.column_count)
    else:  # whole runs lie outside, so neighbours stay neighbours and share their accesses
        word = b.arith("addi", tile.first, step - step % _RUN)
        pair = block.position(b.arith("andi", block.lane, 3))
        column = _RUN * block.position(b.arith("divui", word, _RUN), runs) + 2 * pair + step % _RUN
    place = (column, row) if block.plan.rows_are_keys else (row, column)
    return dict(zip(AXES, (block.batch, tile.head, *place))), word


class Evaluation:
    """Of one tile, in the branch for full tiles or in that for partial ones."""

    def __init__(self, block: Block, formulas: Formulas, tile: Tile, products: Sequence[Val], is_full: bool) -> None:
        self.builder = block.builder
        self.formulas, self.formula = formulas, formulas.full if is_full else formulas.partial
        points, self.has_column, self.has_row = [], list[Val | None](), list[Val | None]()
        is_ragged = block.is_ragged and not is_full
        for element in range(len(products)):
            point, word = _point(block, tile, element, block.is_ragged if formulas.dense_bias else is_ragged)
            points.append(point)
            self.has_column.append(block.has_column(word) if is_ragged else None)
            self.has_row.append(block.has_row(block.rows[half_of(element)]))
        self.mapped = Mapped(block.cores, formulas.body, points)
        self.mapped.bind(SCORE, products)

    def _each(self, term: Term, outside: float) -> list[Val]:
        return self.unless_outside(self.mapped.each(term), outside)

    def unless_outside(self, values: Sequence[Val], outside: float) -> list[Val]:
        return [
            self.builder.select(has, value, outside) if has else value for value, has in zip(values, self.has_column)
        ]

    def scores(self) -> list[Val]:
        """Still to be multiplied by the formula's factor, if it has one."""
        return self._each(self.formula.score, -math.inf)

    def gradients(self, of_scores: Sequence[Val]) -> list[Val]:
        """The products' gradients, given those of the softmax's input. It also writes the results for a bias."""
        assert self.formula.gradient is not None
        self.mapped.bind(GRADIENT, of_scores)
        self.mapped.store(self.formulas.stores, list(zip(self.has_column, self.has_row)))
        return self._each(self.formula.gradient, 0)
