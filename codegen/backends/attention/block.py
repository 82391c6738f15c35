"""One thread block of attention: it owns some rows, and streams past them the tiles of columns that are not empty.

Rows are queries and columns are keys, except where the gradients of keys and values are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles import shared
from fusecut.codegen.tiles.accumulator import Accumulators
from fusecut.codegen.tiles.cores import (
    TILE_ALIGNMENT,
    WARPGROUP,
    SharedTile,
    TensorCores,
    padded,
    tile_bytes,
)
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.ops import TILE
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

_PLANE_BYTES = 4 * TILE


@dataclass(frozen=True)
class Plan:
    """The matrices that one launch keeps, streams and writes, by their names in the problem."""

    own: tuple[str, ...]
    streamed: tuple[str, ...]
    results: tuple[str, ...]
    warpgroups: int = 1
    # The thread blocks that must fit a multiprocessor's registers together, or 0 to leave that to the assembler.
    resident: int = 0

    @property
    def rows_are_keys(self) -> bool:
        return "key" in self.own

    @property
    def threads(self) -> int:
        return WARPGROUP * self.warpgroups

    def bytes_of(self, problem: Problem, names: Sequence[str]) -> int:
        return sum(tile_bytes(width(problem, name)) for name in names)

    def stage_bytes(self, problem: Problem) -> int:
        return self.bytes_of(problem, self.streamed) + 4 * _PLANE_BYTES * self.rows_are_keys

    def shared_bytes(self, problem: Problem) -> int:
        return TILE_ALIGNMENT + self.warpgroups * self.bytes_of(problem, self.own) + 2 * self.stage_bytes(problem)

    def grid(self, problem: Problem) -> dict[str, Size]:
        batch, heads, rows, _ = problem.layout(self.results[0]).sizes
        return {"batch": batch, "rows": expr.ceildiv(rows, TILE * self.warpgroups), "head": heads}


def width(problem: Problem, name: str) -> int:
    """The size of a matrix's heads, with the zeros that fill the last instruction."""
    return padded(_size(problem, name))


def _size(problem: Problem, name: str) -> int:
    return expr.example(problem.layout(name).sizes[3])


class Tile(NamedTuple):
    """A tile of columns that lies in shared memory."""

    head: Size  # of the queries
    first: Val
    is_full: Val
    stage: Val


class Block:
    def __init__(self, problem: Problem, plan: Plan, cores: TensorCores, number: Size) -> None:
        self.problem, self.plan, self.cores = problem, plan, cores
        self.builder, self.indices = b, indices = cores.builder, cores.indices
        self.word, self.position = cores.word, cores.position
        _, self.heads, queries, keys = problem.sizes
        self.row_count, self.column_count = (keys, queries) if plan.rows_are_keys else (queries, keys)
        self.column_tiles = expr.ceildiv(self.column_count, TILE)
        self.is_ragged = expr.mod(self.column_count, TILE) != 0
        self.rows_are_ragged = expr.mod(self.row_count, TILE * plan.warpgroups) != 0

        grid = plan.grid(problem)
        at = indices.unflatten(number, grid)
        self.batch, self.head = at["batch"], at["head"]
        # The queries' heads that it sums over.
        self.group = expr.floordiv(self.heads, grid["head"])
        # Under a causal mask the last queries and the first keys have the most to do, so they start first.
        block_row = self.word(at["rows"] if plan.rows_are_keys else grid["rows"] - 1 - at["rows"])
        self.first_tile = b.arith("muli", block_row, plan.warpgroups)
        warpgroup = b.arith("divui", cores.number, WARPGROUP) if plan.warpgroups > 1 else self.word(0)
        self.first_row = b.arith("muli", b.arith("addi", self.first_tile, warpgroup), TILE)
        self.accumulators = Accumulators(cores, self.first_row, plan.threads)
        self.lane, self.rows, self.column = self.accumulators.lane, self.accumulators.rows, self.accumulators.column

        own_bytes = plan.bytes_of(problem, plan.own)
        base = cores.shared_base(plan.shared_bytes(problem) - TILE_ALIGNMENT)
        self._own = b.arith("addi", base, b.arith("muli", warpgroup, own_bytes))
        self._stages = b.arith("addi", base, plan.warpgroups * own_bytes)

    def safe_row(self, half: int) -> Size:
        return self.position(self.rows[half], self.row_count if self.rows_are_ragged else None)

    def has_row(self, row: Val) -> Val | None:
        return self.builder.compare("slt", row, self.word(self.row_count)) if self.rows_are_ragged else None

    def has_column(self, column: Val) -> Val | None:
        return self.builder.compare("slt", column, self.word(self.column_count)) if self.is_ragged else None

    def offset(self, name: str, *index: Size) -> Size:
        layout = self.problem.layout(name)
        return expr.dot([0 if size == 1 else i for size, i in zip(layout.sizes, index, strict=True)], layout.strides)

    def load(self, name: str, *index: Size) -> Val:
        return self.cores.memory.read(self.cores.interface.memory(self.problem.named[name]), self.offset(name, *index))

    def write(self, name: str, index: Sequence[Size], value: Val) -> None:
        memory = self.cores.interface.memory(self.problem.named[name])
        self.cores.memory.write(memory, self.offset(name, *index), value)

    def own(self, name: str) -> SharedTile:
        return self._among(self._own, self.plan.own, name)

    def streamed(self, tile: Tile, name: str) -> SharedTile:
        return self._among(tile.stage, self.plan.streamed, name)

    def _among(self, start: Val, names: Sequence[str], name: str) -> SharedTile:
        before = self.plan.bytes_of(self.problem, names[: names.index(name)])
        return SharedTile(self.builder.arith("addi", start, before), _size(self.problem, name))

    def _planes(self, tile: Tile) -> Val:
        return self.builder.arith("addi", tile.stage, self.plan.bytes_of(self.problem, self.plan.streamed))

    def of_columns(self, tile: Tile, plane: int) -> list[Val]:
        """One plane of `rows` for this thread's columns of queries."""
        b = self.builder
        start = b.arith("addi", self._planes(tile), b.arith("muli", self.column, 4))
        pairs = (self.cores.read_pair(b.arith("addi", start, plane * _PLANE_BYTES + 4 * n)) for n in range(0, TILE, 8))
        return [value for pair in pairs for value in pair]

    def of_lane(self, tile: Tile, plane: int) -> list[Val]:
        """Two entries of that plane, so that the warp holds all of it."""
        b = self.builder
        start = b.arith("addi", self._planes(tile), plane * _PLANE_BYTES)
        return self.cores.read_pair(b.arith("addi", start, b.arith("muli", self.lane, 8)))

    def _matrix(self, name: str, head: Size, has_row: Callable[[Val], Val | None]) -> shared.Matrix:
        head = expr.floordiv(head, expr.floordiv(self.heads, self.problem.layout(name).sizes[1]), self.indices.ranges)
        return shared.Matrix(self.problem.named[name], partial(self.offset, name, self.batch, head), has_row)

    def _copy_columns(self, tile: Tile) -> None:
        b, thread = self.builder, self.cores.number
        for name in self.plan.streamed:
            matrix = self._matrix(name, tile.head, self.has_column)
            shared.load(self.cores, self.streamed(tile, name), matrix, tile.first, self.plan.threads)
        for first in range(0, 4 * TILE, self.plan.threads) if self.plan.rows_are_keys else ():
            plane = self.position(b.arith("divui", thread, TILE)) + first // TILE
            column = b.arith("addi", tile.first, b.arith("remui", thread, TILE))
            offset = self.offset("rows", plane, self.batch, tile.head, self.position(column))
            to = b.arith("addi", self._planes(tile), b.arith("muli", b.arith("addi", thread, first), 4))
            self.cores.copy(to, self.problem.named["rows"], offset, 4, self.has_column(column))

    def _place(self, number: Val) -> tuple[Size, Val]:
        """The queries' head and the tile of columns of one of the block's steps."""
        if self.group == 1:
            return self.head, number
        b, tiles = self.builder, self.word(self.column_tiles)
        return self.head * self.group + self.position(b.arith("divui", number, tiles)), b.arith("remui", number, tiles)

    def _extreme_marks(self, head: Size, column: Val) -> tuple[Val, Val]:
        """The highest and the lowest mark that the block's rows have in one tile of columns."""
        b, marks = self.builder, []
        for warpgroup in range(self.plan.warpgroups):
            row = self.position(b.arith("addi", self.first_tile, warpgroup), expr.ceildiv(self.row_count, TILE))
            pair = (self.position(column), row) if self.plan.rows_are_keys else (row, self.position(column))
            marks.append(self.load("marks", self.batch, head, *pair))
        return b.arith("maxui", marks[0], marks[-1]), b.arith("minui", marks[0], marks[-1])

    def _marks(self, first: Val) -> list[Val]:
        """A bit for each of 32 steps that must be taken, and one for each whose tile is full."""
        b, steps = self.builder, self.word(self.group * self.column_tiles)
        number = b.arith("addi", first, self.lane)
        head, column = self._place(b.arith("minsi", number, b.arith("subi", steps, 1)))
        highest, lowest = self._extreme_marks(head, column)
        is_needed = b.compare("ne", highest, ops.EMPTY) if self.problem.skips_empty_tiles else None
        is_whole = self.has_column(b.arith("addi", b.arith("muli", column, TILE), TILE - 1))
        conditions = (
            b.both(b.compare("slt", number, steps), is_needed),
            b.both(b.compare("eq", lowest, ops.FULL), is_whole),
        )
        return [self.cores.ballot(condition) for condition in conditions if condition]

    def each_empty_tile(self, visit: Callable[[Size, Val], None]) -> None:
        """Gives `visit` the queries' head and the first column of each tile that `stream` skips."""
        b = self.builder

        def step(number: Size, _: list[Val]) -> None:
            head, column = self._place(self.word(number))
            is_empty = b.compare("eq", self._extreme_marks(head, column)[0], ops.EMPTY)
            b.when(is_empty, lambda: visit(head, b.arith("muli", column, TILE)))

        self.indices.loop((0, self.group * self.column_tiles, 1), [], step)

    def _seek(self, first: Val, left: Val, full: Val) -> list[Val]:
        """Reads on in the marks until a step is `left`, or none can be."""
        b, steps = self.builder, self.word(self.group * self.column_tiles)

        def goes_on(cursor: list[Val]) -> Val:
            has_more = b.compare("slt", b.arith("addi", cursor[0], WARP), steps)
            return b.arith("andi", b.compare("eq", cursor[1], 0), has_more)

        def read(cursor: list[Val]) -> list[Val]:
            following = b.arith("addi", cursor[0], WARP)
            return [following, *self._marks(following)]

        return b.repeat([first, left, full], goes_on, read)

    def _tile_at(self, cursor: Sequence[Val], stage: Val) -> Tile:
        b, (first, left, full) = self.builder, cursor
        bit = b.op(f'"llvm.intr.cttz"({left}) <{{is_zero_poison = false}}> : (i32) -> i32', "i32")
        head, column = self._place(b.arith("addi", first, bit))
        is_full = b.compare("ne", b.arith("andi", b.arith("shrui", full, bit), 1), 0)
        return Tile(head, b.arith("muli", column, TILE), is_full, b.arith("addi", self._stages, stage))

    def first(self) -> list[Val]:
        """A cursor is the first of 32 steps, and the bits of those that are left and of those that are full."""
        return self._seek(self.word(-WARP), self.word(0), self.word(0))

    def following(self, cursor: Sequence[Val]) -> list[Val]:
        b, (first, left, full) = self.builder, cursor
        return self._seek(first, b.arith("andi", left, b.arith("subi", left, 1)), full)

    def is_a_step(self, cursor: Sequence[Val]) -> Val:
        return self.builder.compare("ne", cursor[1], 0)

    def stream(self, carried: Sequence[Val], step: Callable[[Tile, list[Val]], Sequence[Val]]) -> list[Val]:
        """Loads its own rows, and takes `step` for each tile of columns."""
        for name in self.plan.own:
            matrix = self._matrix(name, self.head * self.group, self.has_row)
            shared.load(self.cores, self.own(name), matrix, self.first_row, WARPGROUP)
        return shared.stream(
            self.cores,
            self,
            self.plan.stage_bytes(self.problem),
            lambda cursor, stage: self._copy_columns(self._tile_at(cursor, stage)),
            lambda cursor, stage, values: step(self._tile_at(cursor, stage), values),
            carried,
        )

    def store(self, name: str, sums: Sequence[Val], factors: Sequence[Val | float]) -> None:
        """Writes the block's rows of a result, each times its factor."""

        def write(row: Size, column: Size, pair: Val) -> None:
            self.write(name, (self.batch, self.head, row, column), pair)

        self.accumulators.store(sums[: _size(self.problem, name) // 2], factors, self.has_row, write)
