"""One thread block of attention: it owns some rows, and streams past them the tiles of columns that are not empty.

Rows are queries and columns are keys, except where the gradients of keys and values are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fusecut.codegen.backends.attention.cores import (
    DEPTH,
    PANEL_BYTES,
    PANEL_COLUMNS,
    ROW_BYTES,
    TILE_ALIGNMENT,
    WARPGROUP,
    TensorCores,
    tile_bytes,
)
from fusecut.codegen.backends.loops.builder import Val
from fusecut.codegen.backends.loops.cuda_threads import WARP
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.ops import TILE
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

# For a position whose range simplifies nothing.
_ANY = 1 << 40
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
    return -(-_size(problem, name) // DEPTH) * DEPTH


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
        self.lane = b.arith("andi", cores.number, WARP - 1)
        row = b.arith("ori", b.arith("andi", b.arith("shrui", cores.number, 1), 48), b.arith("shrui", self.lane, 2))
        # This thread's two rows, and the first of its columns in any tile.
        self.rows = [b.arith("addi", b.arith("addi", self.first_row, row), 8 * half) for half in (0, 1)]
        self.column = b.arith("muli", b.arith("andi", self.lane, 3), 2)

        own_bytes = plan.bytes_of(problem, plan.own)
        base = cores.shared_base(plan.shared_bytes(problem) - TILE_ALIGNMENT)
        self._own = b.arith("addi", base, b.arith("muli", warpgroup, own_bytes))
        self._stages = b.arith("addi", base, plan.warpgroups * own_bytes)

    def word(self, size: Size) -> Val:
        return self.builder.resize(self.indices.value(size), "i32")

    def position(self, word: Val, limit: Size | None = None) -> Size:
        """A symbol for `word`, which is first brought below `limit` if there is one."""
        return self.indices.named(
            word if limit is None else self.builder.arith("minsi", word, self.word(limit - 1)), _ANY
        )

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

    def own(self, name: str) -> Val:
        return self._among(self._own, self.plan.own, name)

    def streamed(self, tile: Tile, name: str) -> Val:
        return self._among(tile.stage, self.plan.streamed, name)

    def _among(self, start: Val, names: Sequence[str], name: str) -> Val:
        return self.builder.arith("addi", start, self.plan.bytes_of(self.problem, names[: names.index(name)]))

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

    def _copy_tile(
        self, name: str, to: Val, head: Size, first: Val, threads: int, has: Callable[[Val], Val | None]
    ) -> None:
        """Eight threads take each row of a panel. What lies outside the matrix becomes zeros."""
        b, columns = self.builder, _size(self.problem, name)
        head = expr.floordiv(head, expr.floordiv(self.heads, self.problem.layout(name).sizes[1]), self.indices.ranges)
        piece, row = (
            b.arith("andi", self.cores.number, 7),
            b.arith("divui", b.arith("remui", self.cores.number, threads), 8),
        )
        swizzled = b.arith("muli", b.arith("andi", b.arith("xori", piece, row), 7), 16)
        to, row = (
            b.arith("addi", to, b.arith("addi", b.arith("muli", row, ROW_BYTES), swizzled)),
            b.arith("addi", first, row),
        )
        for step in range(0, TILE, threads // 8):
            for panel, column in enumerate(range(0, columns, PANEL_COLUMNS)):
                is_inside = (
                    b.compare("ult", piece, (columns - column) // 8) if columns - column < PANEL_COLUMNS else None
                )
                offset = self.offset(
                    name, self.batch, head, self.position(row) + step, 8 * self.position(piece) + column
                )
                valid = b.both(has(b.arith("addi", row, step)), is_inside)
                address = b.arith("addi", to, panel * PANEL_BYTES + step * ROW_BYTES)
                self.cores.copy(address, self.problem.named[name], offset, 16, valid)

    def _copy_columns(self, tile: Tile) -> None:
        b, thread = self.builder, self.cores.number
        for name in self.plan.streamed:
            self._copy_tile(name, self.streamed(tile, name), tile.head, tile.first, self.plan.threads, self.has_column)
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

    def stream(self, carried: Sequence[Val], step: Callable[[Tile, list[Val]], Sequence[Val]]) -> list[Val]:
        """Takes `step` for each tile, while the next one is copied into the other of two stages."""
        b, zero = self.builder, self.word(0)

        def fetch(cursor: Sequence[Val], stage: Val) -> None:
            b.when(b.compare("ne", cursor[1], 0), lambda: self._copy_columns(self._tile_at(cursor, stage)))

        def visit(state: list[Val]) -> list[Val]:
            first, left, full, stage, *values = state
            following = self._seek(first, b.arith("andi", left, b.arith("subi", left, 1)), full)
            other = b.arith("xori", stage, self.plan.stage_bytes(self.problem))
            self.cores.finish_copies()
            self.cores.barrier()
            fetch(following, other)
            return [*following, other, *step(self._tile_at(state[:3], stage), values)]

        for name in self.plan.own:
            self._copy_tile(name, self.own(name), self.head * self.group, self.first_row, WARPGROUP, self.has_row)
        start = self._seek(self.word(-WARP), zero, zero)
        fetch(start, zero)
        results = b.repeat([*start, zero, *carried], lambda state: b.compare("ne", state[1], 0), visit)
        self.cores.finish_copies()
        return results[4:]

    def store(self, name: str, sums: Sequence[Val], factors: Sequence[Val | float]) -> None:
        """Writes the block's rows of a result, each times its factor."""
        b = self.builder

        def store_row(half: int) -> None:
            column = 2 * self.position(b.arith("andi", self.lane, 3))
            for first in range(2 * half, _size(self.problem, name) // 2, 4):
                word = self.cores.pack(*(b.arith("mulf", value, factors[half]) for value in sums[first : first + 2]))
                index = self.batch, self.head, self.position(self.rows[half]), column + first // 4 * 8
                self.write(name, index, b.op(f"llvm.bitcast {word} : i32 to vector<2xi16>", "i16", 2))

        for half in (0, 1):
            b.when(self.has_row(self.rows[half]), partial(store_row, half))
