"""One thread block of attention: it owns some rows, and streams past them the tiles of columns that are not empty.

Rows are queries and columns are keys, except where the gradients of keys and values are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusecut.codegen.kernel.builder import Builder, Val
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
    # With these a further warpgroup loads through TMA: the stages of streamed matrices, and of the block's own.
    stages: int = 0
    own_stages: int = 1
    # Whether the longest rows of all samples come first. Else one sample's blocks run together, and share L2.
    by_rows: bool = False

    @property
    def rows_are_keys(self) -> bool:
        return "key" in self.own

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.warpgroups + bool(self.stages))

    def bytes_of(self, problem: Problem, names: Sequence[str]) -> int:
        return sum(tile_bytes(width(problem, name)) for name in names)

    def stage_bytes(self, problem: Problem) -> int:
        return self.bytes_of(problem, self.streamed) + 4 * _PLANE_BYTES * self.rows_are_keys

    def shared_bytes(self, problem: Problem) -> int:
        own = self.own_stages * self.warpgroups * self.bytes_of(problem, self.own)
        return TILE_ALIGNMENT * (1 + bool(self.stages)) + own + (self.stages or 2) * self.stage_bytes(problem)

    def grid(self, problem: Problem) -> dict[str, Size]:
        batch, heads, rows, _ = problem.layout(self.results[0]).sizes
        order: dict[str, Size] = {"rows": 0} if self.by_rows else {}
        return order | {"batch": batch, "rows": expr.ceildiv(rows, TILE * self.warpgroups), "head": heads}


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
    """Subclasses load its tiles."""

    # Where this warpgroup's own matrices lie.
    own_tiles: Val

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
        self.warpgroup = b.arith("divui", cores.number, WARPGROUP) if plan.warpgroups > 1 else self.word(0)
        self.first_row = b.arith("muli", b.arith("addi", self.first_tile, self.warpgroup), TILE)
        self.accumulators = Accumulators(cores, self.first_row, plan.threads)
        self.lane, self.rows, self.column = self.accumulators.lane, self.accumulators.rows, self.accumulators.column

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
        return self._among(self.own_tiles, self.plan.own, name)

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

    def head_in(self, name: str, head: Size) -> Size:
        """The head of a matrix that goes with one of the queries'."""
        return expr.floordiv(head, expr.floordiv(self.heads, self.problem.layout(name).sizes[1]), self.indices.ranges)

    def copy_planes(self, tile: Tile, thread: Val, threads: int) -> None:
        """What backward knows of a tile's queries, where those are its columns."""
        b = self.builder
        for first in range(0, 4 * TILE, threads) if self.plan.rows_are_keys else ():
            plane = self.position(b.arith("divui", thread, TILE)) + first // TILE
            column = b.arith("addi", b.arith("addi", tile.first, b.arith("remui", thread, TILE)), first % TILE)
            offset = self.offset("rows", plane, self.batch, tile.head, self.position(column))
            to = b.arith("addi", self._planes(tile), b.arith("muli", b.arith("addi", thread, first), 4))
            self.cores.copy(to, self.problem.named["rows"], offset, 4, self.has_column(column))

    def place(self, number: Val) -> tuple[Size, Val]:
        """The queries' head and the tile of columns of one of the block's steps."""
        if self.group == 1:
            return self.head, number
        b, tiles = self.builder, self.word(self.column_tiles)
        return self.head * self.group + self.position(b.arith("divui", number, tiles)), b.arith("remui", number, tiles)

    def mark(self, warpgroup: Val | int, head: Size, column: Val) -> Val:
        """That of a warpgroup's rows in one tile of columns. Past the last row, it is another's."""
        row = self.position(self.builder.arith("addi", self.first_tile, warpgroup), expr.ceildiv(self.row_count, TILE))
        pair = (self.position(column), row) if self.plan.rows_are_keys else (row, self.position(column))
        return self.load("marks", self.batch, head, *pair)

    def is_needed(self, mark: Val) -> Val | None:
        return self.builder.compare("ne", mark, ops.EMPTY) if self.problem.skips_empty_tiles else None

    def is_full(self, mark: Val, column: Val) -> Val:
        b = self.builder
        is_whole = self.has_column(b.arith("addi", b.arith("muli", column, TILE), TILE - 1))
        return b.arith("andi", b.compare("eq", mark, ops.FULL), is_whole or True)

    def each_empty_tile(self, visit: Callable[[Size, Val], None]) -> None:
        """Gives `visit` the queries' head and the first column of each tile in which this warpgroup has no weight."""
        b = self.builder

        def step(number: Size, _: list[Val]) -> None:
            head, column = self.place(self.word(number))
            is_empty = b.compare("eq", self.mark(self.warpgroup, head, column), ops.EMPTY)
            b.when(is_empty, lambda: visit(head, b.arith("muli", column, TILE)))

        self.indices.loop((0, self.group * self.column_tiles, 1), [], step)

    def stream(self, carried: Sequence[Val], step: Callable[[Tile, list[Val]], Sequence[Val]]) -> list[Val]:
        """Takes `step` for each tile of columns that is not empty, once it and the block's own rows are loaded."""
        raise NotImplementedError

    def store(self, name: str, sums: Sequence[Val], factors: Sequence[Val | float]) -> None:
        """Writes the block's rows of a result, each times its factor."""

        def write(row: Size, column: Size, pair: Val) -> None:
            self.write(name, (self.batch, self.head, row, column), pair)

        self.accumulators.store(sums[: _size(self.problem, name) // 2], factors, self.has_row, write)


def lowest_bit(builder: Builder, word: Val) -> Val:
    return builder.op(f'"llvm.intr.cttz"({word}) <{{is_zero_poison = false}}> : (i32) -> i32', "i32")
