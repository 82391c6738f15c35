"""The backward kernels. One sums over keys for the queries' gradient, and one over queries for the other two.

Both compute the weights again. Neither needs atomics, so the gradients repeat bit for bit.
"""

from __future__ import annotations

from functools import cache, partial
from itertools import product

from fusecut.codegen.backends.attention.block import Block, Tile, width
from fusecut.codegen.backends.attention.dropout import Dropout
from fusecut.codegen.backends.attention.formulas import Evaluation, Formulas, are_moderate, prefetch
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.accumulator import column_of, half_of
from fusecut.codegen.tiles.cores import WARPGROUP
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.ops import LOG2_E, TILE
from fusecut.dialects.attention.scores import AXES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

# The streamed matrix that each gradient is a weighted sum of.
_SUMMED = {"query_gradient": "key", "key_gradient": "query", "value_gradient": "grad"}
# The adjacent columns that a thread fills with zeros.
_RUN = 8


def emit(block: Block, formulas: Formulas) -> None:
    b, cores, problem, plan = block.builder, block.cores, block.problem, block.plan
    counts, dropout = [width(problem, name) // 2 for name in plan.results], Dropout(block)
    of_rows = [
        [block.load("rows", plane, block.batch, block.head, block.safe_row(half)) for half in (0, 1)]
        for plane in range(0 if plan.rows_are_keys else 4)
    ]

    rows_are_moderate = are_moderate(block, of_rows[ops.SHIFT]) if of_rows and formulas.is_unbounded else None

    def counts_as_full(tile: Tile) -> Val:
        if not formulas.is_unbounded:
            return tile.is_full
        return b.arith("andi", tile.is_full, rows_are_moderate or are_moderate(block, block.of_lane(tile, ops.SHIFT)))

    def split(values: list[Val], sizes: list[int]) -> list[list[Val]]:
        return [values[sum(sizes[:number]) :][:size] for number, size in enumerate(sizes)]

    def factors(tile: Tile, products: list[list[Val]], is_full: bool) -> list[Val]:
        """For each result, the packed square that multiplies its streamed matrix."""
        evaluation, of_columns = Evaluation(block, formulas, tile, products[0], is_full), cache(block.of_columns)

        def known(plane: int, element: int) -> Val:
            return of_rows[plane][half_of(element)] if of_rows else of_columns(tile, plane)[column_of(element)]

        def exponent(element: int, score: Val) -> Val:
            if factor := evaluation.formula.factor:
                return b.intrinsic("fma", score, factor * LOG2_E, known(ops.EXPONENT, element))
            shifted = b.arith("subf", score, known(ops.SHIFT, element))
            return b.intrinsic("fma", shifted, LOG2_E, known(ops.LOG_SCALE, element))

        weights = [cores.exp2(exponent(*each)) for each in enumerate(evaluation.scores())]
        packed: list[Val] = []
        for name in plan.results:
            values = dropout.apply(tile, weights if name == "value_gradient" else products[1])
            if name != "value_gradient":
                scaled = (b.arith("mulf", value, dropout.scale) for value in values)
                excess = [b.arith("subf", value, known(ops.DELTA, element)) for element, value in enumerate(scaled)]
                values = evaluation.gradients([b.arith("mulf", *pair) for pair in zip(weights, excess)])
            packed += block.accumulators.packed(values)
        return packed

    def step(tile: Tile, carried: list[Val]) -> list[Val]:
        prefetch(block, formulas, tile)
        pairs, is_full = zip(plan.own, plan.streamed), counts_as_full(tile)
        products = cores.dot([(block.own(a), block.streamed(tile, c)) for a, c in pairs])
        packed = b.branch(is_full, partial(factors, tile, products, True), partial(factors, tile, products, False))
        tiles = [block.streamed(tile, _SUMMED[name]) for name in plan.results]
        sums = cores.dot_add(list(zip(split(carried, counts), split(packed, [TILE // 4] * len(counts)), tiles)))
        return [value for part in sums for value in part]

    if len(problem.stores) > len(problem.summed) and problem.skips_empty_tiles:
        block.each_empty_tile(partial(_store_zeros, block))
    final = block.stream([b.constant(0, "f32")] * sum(counts), step)
    for name, sums in zip(plan.results, split(final, counts)):
        block.store(name, sums, [dropout.scale if name == "value_gradient" else formulas.gradient_factor] * 2)


def _store_zeros(block: Block, head: Size, first: Val) -> None:
    """The scores' gradient in an empty tile. A warpgroup's threads go along the rows, so that their writes merge."""
    b, cores = block.builder, block.cores
    thread, across = b.arith("remui", cores.number, WARPGROUP), TILE // _RUN
    top = b.arith("addi", block.first_row, b.arith("divui", thread, across))
    run = b.arith("addi", b.arith("divui", first, _RUN), b.arith("remui", thread, across))
    lanes = 1 if block.is_ragged else _RUN

    def write(row: Size, column: Size) -> None:
        point = dict(zip(AXES, (block.batch, head, *((column, row) if block.plan.rows_are_keys else (row, column)))))
        for store in (each for each in block.problem.stores if each.data.buffer not in block.problem.summed):
            offset = expr.substitute(store.data.offset, point, block.indices.ranges)
            zeros = b.constant(0, stored_element(store.args[0].dtype), lanes)
            cores.memory.store(cores.interface.memory(store.data.buffer), offset, zeros)

    for down, step in product(range(0, TILE, WARPGROUP // across), range(0, _RUN, lanes)):
        column = _RUN * block.position(run) + step
        is_inside = b.both(block.has_row(b.arith("addi", top, down)), block.has_column(block.word(column)))
        b.when(is_inside, partial(write, block.position(top) + down, column + block.indices.lane(lanes)))
