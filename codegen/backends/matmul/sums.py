"""Sums that leave the kernel in float32: a weight's gradient, or the shares of a split sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import torch

from fusecut.codegen.backends.matmul.epilogue import Epilogue
from fusecut.codegen.backends.matmul.problem import PIECE
from fusecut.codegen.backends.matmul.schedule import CLUSTER, ROWS, Schedule
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.accumulator import Accumulators
from fusecut.codegen.tiles.cores import WARPGROUP
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body
from fusecut.dialects.loops.epilogue import ROOT
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Term


def adding_shares(body: Body, schedule: Schedule) -> Body:
    """The epilogue as a loop kernel, which adds the shares in their order. They lie in one more buffer."""
    buffer, elements = len(body.buffers), schedule.problem.elements

    def change(term: Term) -> Term:
        if term.op != ROOT:
            return term
        places = (terms.Address(buffer, term.data.offset + share * elements) for share in range(schedule.shares))
        return reduce(Term.__add__, (terms.make("load", torch.float32, (), each) for each in places)).to(term.dtype)

    shares = Layout.contiguous([schedule.shares * elements], torch.float32, body.device)
    return replace(body.mapped(change), buffers=(*body.buffers, shares))


class Sums(Epilogue):
    """Four threads write a whole sector of a row, so nothing is staged."""

    def finish(self, sums: Sequence[Sequence[Val]], loaded: Sequence[Val]) -> None:
        b, cores, problem, tile = self.builder, self.cores, self.problem, self.tile
        target = len(self.emitter.body.buffers) if self.schedule.needs_workspace else problem.copy
        assert target is not None
        first = cores.position(tile.share) * problem.batches + cores.position(tile.batch)

        def write_row(own: Accumulators, row: Val, values: Sequence[Val]) -> None:
            start = (first * problem.rows + cores.position(row)) * problem.columns
            start += 2 * cores.position(b.arith("andi", own.lane, 3))
            for number in range(len(values) // 4 + 1):
                piece = b.arith("addi", b.arith("divui", tile.column, PIECE), number)
                is_inside = self._inside(piece, expr.floordiv(problem.columns, PIECE), self.schedule.columns // PIECE)[
                    1
                ]
                at, pair = start + PIECE * cores.position(piece), b.pack(values[4 * number :][:2])
                b.when(is_inside, partial(cores.memory.write, cores.interface.memory(target), at, pair))

        for slab, values in enumerate(sums):
            own = Accumulators(cores, self._top(slab), WARPGROUP)
            for half, row in enumerate(own.rows):
                has_row = self._inside(row, problem.rows, ROWS * CLUSTER)[1]
                b.when(has_row, partial(write_row, own, row, values[2 * half :][: len(values) - 2]))
