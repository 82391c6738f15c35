"""How a matmul is cut into tiles, and how long those take."""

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
    # Which share of the terms it sums, and the row at which its matrix or its group ends.
    share: Val
    end: Val


@dataclass(frozen=True)
class Schedule:
    problem: Problem
    columns: int
    # Whether the teams take whole tiles in turn, so that one's epilogue runs while the other multiplies.
    in_turns: bool
    # Into how many shares the terms of each sum are split. A second launch adds those, and runs the epilogue.
    shares: int = 1

    @property
    def writes_sums(self) -> bool:
        """Whether the sums leave the kernel in float32, as they are."""
        return self.shares > 1 or self.problem.is_wide

    @property
    def needs_workspace(self) -> bool:
        return self.shares > 1 or (self.problem.is_wide and self.problem.copy is None)

    @property
    def steps(self) -> list[Size]:
        """The stages that a tile takes of each pair of factors."""
        return [expr.ceildiv(left.depth, PANEL_COLUMNS * self.shares) for left, _ in self.problem.pairs]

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
        if self.shares > 1 and (problem.summand or len(problem.pairs) > 1 or problem.ends is not None):
            return False
        if problem.stretches:
            spans = (2 * each.apart for each in problem.stretches.values() if len(each.parts) > 1)
            are_whole = all(isinstance(span, int) and self.columns % span == 0 for span in spans)
            return self.shares == 1 and are_whole and not any(start % self.columns for start in problem.stretches)
        if parts == 1 or self.writes_sums:
            return parts == 1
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
        """Groups of rows have up to one more row of tiles each."""
        (down, across), problem = self.grid, self.problem
        return self.shares * problem.batches * (down if problem.ends is None else down + problem.groups - 1) * across

    @property
    def clusters(self) -> Size:
        return expr.minimum(self.tiles, self.problem.body.processor.multiprocessors // CLUSTER)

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
        processor, tuning, elements = body.processor, body.tuning, max(expr.example(problem.elements), 1)
        rate = processor.matrix_rate * tuning.tile_rate / processor.multiprocessors
        rate /= tuning.gathered_rows_slowdown if problem.gather else 1
        multiplying = 2 * ROWS * (self.columns + tuning.tile_overhead_columns) * PANEL_COLUMNS / rate
        multiplying *= expr.example(sum(self.steps))
        waves = self._waves()
        instructions = (cost.instructions(each, tuning.epilogue_call_slowdown) for each in problem.bodies)
        each = 2 if self.writes_sums else sum(instructions) / elements
        finishing = (
            each * ROWS * self.columns * tuning.epilogue_slowdown * processor.multiprocessors / processor.scalar_rate
        )
        finishing += problem.reread_bytes / elements * ROWS * self.columns / tuning.epilogue_reread_rate
        busy = waves * max(multiplying, finishing) + finishing if self.in_turns else waves * (multiplying + finishing)
        read = sum(
            expr.example(expr.product(n for n, step in zip(x.sizes, x.strides) if step != 0)) for x in problem.operands
        )
        written = 0 if self.needs_workspace else tuning.epilogue_slowdown * sum(map(cost.traffic, problem.bodies))
        moving = (read * problem.dtype.itemsize + written) / processor.bytes_per_second
        after = processor.launch_seconds * bool(body.reductions)
        if self.needs_workspace:
            after += (
                cost.kernel_seconds(body)
                + 8 * self.shares * elements / processor.bytes_per_second * tuning.shares_slowdown
            )
        return processor.launch_seconds + tuning.tile_ramp_seconds + max(busy, moving) + after

    def _waves(self) -> float:
        """Where sizes vary, the last wave is half full in the mean, and so are a group's last tiles."""
        tiles, at_once = expr.example(self.tiles), self.problem.body.processor.multiprocessors // CLUSTER
        if self.problem.ends is not None:
            return max((tiles + expr.example(expr.product(self.grid))) / 2 / at_once + 0.5, 1)
        return math.ceil(tiles / at_once) if isinstance(self.tiles, int) else max(tiles / at_once + 0.5, 1)


def scheduled(problem: Problem, columns: int, shares: int) -> Schedule:
    """A team's registers hold the sums of 128 rows by up to 192 columns. With one wave, no epilogue can be hidden."""
    return Schedule(problem, columns, columns <= 192 and shares == 1, shares)


def candidates(problem: Problem) -> Iterator[Schedule]:
    """For each width, the sums whole and in the best number of shares."""
    tuning = problem.body.tuning
    most = min(tuning.max_sum_shares, expr.example(problem.pairs[0][0].depth) // tuning.min_share_terms)
    for columns in tuning.tile_columns:
        whole, *split = (scheduled(problem, columns, shares) for shares in range(1, max(most, 1) + 1))
        best = min((each for each in split if each.is_possible), key=Schedule.seconds, default=None)
        yield from (each for each in (whole, best) if each and each.is_possible)
