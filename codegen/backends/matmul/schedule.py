"""How a matmul is cut into tiles, in which order thread blocks take those, and how long that takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusecut.codegen.backends.matmul.problem import Problem
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import PANEL_COLUMNS, ROW_BYTES, TILE, TILE_ALIGNMENT, TensorCores
from fusecut.codegen.tiles.staging import STAGING_BYTES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops import cost

ROWS = 2 * TILE
# The thread blocks above one another that share the loads of the right factor. Alone, each would ask too much of L2.
CLUSTER = 2
# The warpgroups that multiply.
TEAMS = 2
BARRIER_BYTES = 16


class Tile(NamedTuple):
    batch: Val
    row: Val
    # The first position on the epilogue's column axes.
    column: Val
    # Its number among the tiles that lie above one another, in all batches, and among those side by side.
    down: Val
    across: Val


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    columns: int
    # Whether the teams take whole tiles in turn, so that one's epilogue runs while the other multiplies.
    in_turns: bool

    @property
    def slabs(self) -> int:
        """The runs of 64 rows that a team holds."""
        return ROWS // TILE if self.in_turns else ROWS // TILE // TEAMS

    @property
    def stage_bytes(self) -> int:
        return (ROWS + self.columns) * ROW_BYTES

    @property
    def stages(self) -> int:
        room = self.problem.body.processor.shared_bytes - TILE_ALIGNMENT - TEAMS * STAGING_BYTES
        return room // (self.stage_bytes + BARRIER_BYTES)

    @property
    def shared_bytes(self) -> int:
        return TILE_ALIGNMENT + self.stages * (self.stage_bytes + BARRIER_BYTES) + TEAMS * STAGING_BYTES

    @property
    def width(self) -> int:
        """The positions that a tile has on the epilogue's column axes."""
        return self.columns // len(self.problem.parts)

    @property
    def run(self) -> int:
        """A tile holds this many columns of one part, and then of the next."""
        apart = self.problem.apart
        return apart if isinstance(apart, int) and len(self.problem.parts) > 1 and apart < self.width else self.width

    @property
    def is_possible(self) -> bool:
        problem, parts = self.problem, len(self.problem.parts)
        if parts == 1:
            return True
        if self.run < self.width:
            return self.width % self.run == 0
        is_in_step = problem.apart * parts == problem.columns or expr.exact_div(problem.apart, self.width) is not None
        return is_in_step and (self.run % PANEL_COLUMNS == 0 or not any(x.is_transposed for _, x in problem.pairs))

    @property
    def grid(self) -> tuple[Size, Size]:
        """The clusters' tiles of one batch, down and across."""
        length = expr.product(self.problem.column_axes.values())
        return expr.ceildiv(self.problem.rows, ROWS * CLUSTER), expr.ceildiv(length, self.width)

    @property
    def tiles(self) -> Size:
        return self.problem.batches * expr.product(self.grid)

    @property
    def clusters(self) -> Size:
        return expr.minimum(self.tiles, self.problem.body.processor.multiprocessors // CLUSTER)

    def tile(self, cores: TensorCores, number: Val, rank: Val) -> Tile:
        """Clusters walk down a band of tiles before they move right, so that their operands meet in L2."""
        b, band = cores.builder, self.problem.body.tuning.matmul_band
        down, across = map(cores.word, self.grid)
        batch, number = (b.arith(op, number, cores.word(expr.product(self.grid))) for op in ("divui", "remui"))
        top, rest = (b.arith(op, number, b.arith("muli", across, band)) for op in ("divui", "remui"))
        top = b.arith("muli", top, band)
        height = b.arith("minui", b.arith("subi", down, top), band)
        row = b.arith("addi", b.arith("muli", b.arith("addi", top, b.arith("remui", rest, height)), CLUSTER), rank)
        column, above = b.arith("divui", rest, height), b.arith("muli", b.arith("muli", batch, down), CLUSTER)
        corner = b.arith("muli", row, ROWS), b.arith("muli", column, self.width)
        return Tile(batch, *corner, b.arith("addi", above, row), column)

    def place_of(self, part: int, position: int) -> int:
        """Where in a tile the column lies that a part has at one of its positions."""
        return (position // self.run * len(self.problem.parts) + part) * self.run + position % self.run

    def column_at(self, cores: TensorCores, tile: Tile, place: int) -> Val:
        """The result's column at a place in a tile."""
        b, problem, parts = cores.builder, self.problem, len(self.problem.parts)
        if parts == 1 or self.run < self.width:
            return b.arith("addi", b.arith("muli", tile.column, parts), place)
        skipped = b.arith("subi", tile.column, b.arith("remui", tile.column, cores.word(problem.apart)))
        start = tile.column if problem.apart * parts == problem.columns else b.arith("addi", tile.column, skipped)
        return b.arith("addi", start, cores.word(place // self.run * problem.apart + place % self.run))

    def seconds(self) -> float:
        problem, body = self.problem, self.problem.body
        processor, tuning = body.processor, body.tuning
        depth = sum(-(-expr.example(left.depth) // PANEL_COLUMNS) * PANEL_COLUMNS for left, _ in problem.pairs)
        rate = processor.matrix_rate * tuning.tile_rate / processor.multiprocessors
        waves = expr.example(self.tiles) / (processor.multiprocessors // CLUSTER)
        # Where sizes vary, the last wave is half full in the mean.
        waves = math.ceil(waves) if isinstance(self.tiles, int) else max(waves + 0.5, 1)
        multiplying = 2 * ROWS * (self.columns + tuning.tile_overhead_columns) * depth / rate
        elements = max(expr.example(problem.batches * problem.rows * problem.columns), 1)
        finishing = cost.instructions(body, tuning.epilogue_call_slowdown) / elements * ROWS * self.columns
        finishing *= tuning.epilogue_slowdown * processor.multiprocessors / processor.scalar_rate
        busy = waves * max(multiplying, finishing) + finishing if self.in_turns else waves * (multiplying + finishing)
        operands = [*(each for pair in problem.pairs for each in pair), *filter(None, [problem.summand])]
        read = sum(expr.example(expr.product(n for n, step in zip(x.sizes, x.strides) if step != 0)) for x in operands)
        moving = (
            read * problem.dtype.itemsize + tuning.epilogue_slowdown * cost.traffic(body)
        ) / processor.bytes_per_second
        launches = 1 + bool(body.reductions)
        return launches * processor.launch_seconds + tuning.tile_ramp_seconds + max(busy, moving)


def candidates(problem: Problem) -> Iterator[Schedule]:
    """A team's registers hold the sums of 128 rows by up to 192 columns."""
    for columns in problem.body.tuning.tile_columns:
        if (schedule := Schedule(problem, columns, in_turns=columns <= 192)).is_possible:
            yield schedule
