"""The forward kernel: a softmax in one pass, whose sums shrink whenever a row meets a higher score."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fusecut.codegen.backends.attention.block import Block, Tile, width
from fusecut.codegen.backends.attention.dropout import Dropout
from fusecut.codegen.backends.attention.formulas import Evaluation, Formulas, are_moderate, prefetch
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.accumulator import by_half, half_of
from fusecut.dialects.attention.ops import LOG2_E


def _fold(combine: Callable[[Val, Val], Val], values: Sequence[Val]) -> Val:
    return values[0] if len(values) == 1 else combine(_fold(combine, values[::2]), _fold(combine, values[1::2]))


def emit(block: Block, formulas: Formulas) -> None:
    b, cores, accumulators, problem = block.builder, block.cores, block.accumulators, block.problem
    add, dropout = partial(b.arith, "addf"), Dropout(block)

    def tops_of(scores: list[Val]) -> list[Val]:
        return [_fold(cores.larger, row) for row in by_half(scores)]

    def look_at(products: list[Val]) -> list[Val]:
        """Whether the formula for full tiles can take them, and this thread's highest in each row."""
        return [are_moderate(block, tops := tops_of(products), formulas.full.factor or 1), *tops]

    def softmax(tile: Tile, products: list[Val], carried: list[Val], is_full: bool, tops: list[Val]) -> list[Val]:
        """The rows' new peaks and sums, the factors for what they had summed, and the packed weights."""
        evaluation, peaks, sums = Evaluation(block, formulas, tile, products, is_full), carried[:2], carried[2:4]
        scores, factor = evaluation.scores(), evaluation.formula.factor
        rows, highest = by_half(scores), accumulators.across_rows(cores.larger, tops or tops_of(scores))
        new = [cores.larger(peak, b.arith("mulf", top, factor) if factor else top) for peak, top in zip(peaks, highest)]
        shifts = [b.select(b.compare("oeq", peak, -math.inf), 0.0, peak) for peak in new]

        def exp(value: Val, shift: Val) -> Val:
            return cores.exp2(b.arith("mulf", b.arith("subf", value, shift), LOG2_E))

        def weight(score: Val, shift: Val) -> Val:
            if factor is None:
                return exp(score, shift)
            return cores.exp2(b.intrinsic("fma", score, factor * LOG2_E, b.arith("mulf", shift, -LOG2_E)))

        decays = list(map(exp, peaks, shifts))
        totals = [_fold(add, [weight(score, shift) for score in row]) for row, shift in zip(rows, shifts)]
        weights = dropout.apply(tile, [weight(score, shifts[half_of(n)]) for n, score in enumerate(scores)])
        sums = [b.intrinsic("fma", *operands) for operands in zip(sums, decays, totals)]
        return [*new, *sums, *decays, *accumulators.packed(weights)]

    def step(tile: Tile, carried: list[Val]) -> list[Val]:
        prefetch(block, formulas, tile)
        (products,) = cores.dot([(block.own("query"), block.streamed(tile, "key"))])
        is_full, tops = tile.is_full, list[Val]()
        if formulas.is_unbounded:
            is_full, *tops = b.branch(is_full, partial(look_at, products), lambda: [tile.is_full, *carried[:2]])
        branch = partial(softmax, tile, products, carried)
        results = b.branch(is_full, partial(branch, True, tops), partial(branch, False, []))
        output = accumulators.scaled(carried[4:], results[4:6])
        return results[:4] + cores.dot_add([(output, results[6:], block.streamed(tile, "value"))])[0]

    initial = [-math.inf] * 2 + [0.0] * (2 + width(problem, "value") // 2)
    final = block.stream([b.constant(value, "f32") for value in initial], step)
    sums = accumulators.across_rows(add, final[2:4])
    divisors = [b.select(b.compare("oeq", total, 0.0), 1.0, total) if problem.zero_empty else total for total in sums]
    reciprocals = (cores.arithmetic.apply("fast_reciprocal", torch.float32, each) for each in divisors)
    block.store("output", final[4:], [b.arith("mulf", each, dropout.scale) for each in reciprocals])

    def store_statistics(half: int) -> None:
        for plane, value in enumerate((final[half], cores.arithmetic.apply("log2", torch.float32, sums[half]))):
            block.write("statistics", (plane, block.batch, block.head, block.position(block.rows[half])), value)

    for half, row in enumerate(block.rows):
        b.when(b.both(b.compare("eq", block.column, 0), block.has_row(row)), partial(store_statistics, half))
