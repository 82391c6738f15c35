"""Loads tiles into shared memory, and streams them through two stages.

A tile has 64 rows, in panels of 64 columns. Within a panel, the 16-byte piece c of row r lies at c xor (r mod 8), which
is Hopper's 128-byte swizzle and spreads every access over all banks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import PANEL_BYTES, PANEL_COLUMNS, ROW_BYTES, TILE, SharedTile, TensorCores
from fusecut.dialects.ir.expr import Size


class Matrix(NamedTuple):
    """In global memory. Its rows are contiguous, and start on 16 bytes."""

    buffer: int
    # Given a row and a column.
    offset: Callable[[Size, Size], Size]
    # Whether it has a row, or None if that is known.
    has_row: Callable[[Val], Val | None]


def load(cores: TensorCores, tile: SharedTile, matrix: Matrix, first_row: Val, threads: int) -> None:
    """Starts the copy. Eight threads take each row of a panel. What lies outside the matrix becomes zeros."""
    b = cores.builder
    piece, row = b.arith("andi", cores.number, 7), b.arith("divui", b.arith("remui", cores.number, threads), 8)
    swizzled = b.arith("muli", b.arith("andi", b.arith("xori", piece, row), 7), 16)
    to = b.arith("addi", tile.address, b.arith("addi", b.arith("muli", row, ROW_BYTES), swizzled))
    row = b.arith("addi", first_row, row)
    for step in range(0, TILE, threads // 8):
        for panel, column in enumerate(range(0, tile.columns, PANEL_COLUMNS)):
            left = tile.columns - column
            is_inside = b.compare("ult", piece, left // 8) if left < PANEL_COLUMNS else None
            offset = matrix.offset(cores.position(row) + step, 8 * cores.position(piece) + column)
            valid = b.both(matrix.has_row(b.arith("addi", row, step)), is_inside)
            cores.copy(b.arith("addi", to, panel * PANEL_BYTES + step * ROW_BYTES), matrix.buffer, offset, 16, valid)


class Order(Protocol):
    """The steps that a thread block takes. A cursor is the words that say where it is among them."""

    def first(self) -> list[Val]: ...

    def following(self, cursor: Sequence[Val]) -> list[Val]: ...

    def is_a_step(self, cursor: Sequence[Val]) -> Val: ...


def stream(
    cores: TensorCores,
    order: Order,
    stage_bytes: int,
    fetch: Callable[[Sequence[Val], Val], None],
    step: Callable[[Sequence[Val], Val, list[Val]], Sequence[Val]],
    carried: Sequence[Val],
) -> list[Val]:
    """Takes `step` for each cursor, while `fetch` loads the next one's tiles. Both get the offset of their stage."""
    b, zero = cores.builder, cores.word(0)
    count = len(start := order.first())

    def visit(state: list[Val]) -> list[Val]:
        cursor, (stage, *values) = state[:count], state[count:]
        following, other = order.following(cursor), b.arith("xori", stage, stage_bytes)
        cores.finish_copies()
        cores.barrier()
        b.when(order.is_a_step(following), lambda: fetch(following, other))
        return [*following, other, *step(cursor, stage, values)]

    b.when(order.is_a_step(start), lambda: fetch(start, zero))
    results = b.repeat([*start, zero, *carried], lambda state: order.is_a_step(state[:count]), visit)
    cores.finish_copies()
    return results[count + 1 :]
