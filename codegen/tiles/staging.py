"""Passes a panel of a warp's results through shared memory, from the accumulator's layout to pieces of 16 bytes."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.tiles.cores import PANEL_BYTES, ROW_BYTES, TensorCores

WARP_ROWS = 16
# For each warpgroup.
STAGING_BYTES = PANEL_BYTES


class Staging:
    """Its rows are swizzled as those of `shared.py` are. The warp must meet between writes and reads."""

    def __init__(self, cores: TensorCores, start: Val, thread: Val) -> None:
        self.cores, b = cores, cores.builder
        self.lane = b.arith("remui", thread, WARP)
        self.start = b.arith("addi", start, b.arith("muli", b.arith("divui", thread, WARP), WARP_ROWS * ROW_BYTES))

    def _address(self, row: Val, piece: Val) -> Val:
        b = self.cores.builder
        swizzled = b.arith("muli", b.arith("xori", piece, b.arith("andi", row, 7)), 16)
        return b.arith("addi", self.start, b.arith("addi", b.arith("muli", row, ROW_BYTES), swizzled))

    def write(self, pieces: Sequence[Sequence[Val]]) -> None:
        """For each piece, this thread's packed words in its two rows."""
        b = self.cores.builder
        row, is_second = (b.arith(op, self.lane, WARP_ROWS) for op in ("remui", "divui"))
        for first in range(0, len(pieces), 2):
            address = self._address(row, b.arith("addi", is_second, first))
            self.cores.store_matrices(address, [*pieces[first], *pieces[first + 1]])

    def read(self, row: Val, piece: Val) -> Val:
        return self.cores.read_piece(self._address(row, piece))
