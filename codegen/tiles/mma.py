"""`dot` on any GPU since Ampere: each warp loads fragments, and multiplies 16 x 16 by 16 x 8 at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import DEPTH, PANEL_BYTES, ROW_BYTES, TILE, SharedTile, TensorCores, padded, slots


class Fragments(NamedTuple):
    left: Sequence[Val]  # four words
    right: Sequence[Val]  # two words
    sums: Sequence[Val]  # four floats


class Mma(TensorCores):
    def load_matrices(self, addresses: Sequence[Val], transposed: bool) -> list[list[Val]]:
        """For each address, one word of each of four 8 x 8 matrices. Lane 8 * m + r points at row r of matrix m."""
        code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {slots(0, 4)}, [$4];"
        return [self.assembly(code, ["i32"] * 4, [address]) for address in addresses]

    def multiply(self, fragments: Sequence[Fragments]) -> list[list[Val]]:
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.half}.{self.half}.f32"
        code = f"{name} {slots(0, 4)}, {slots(4, 4)}, {slots(8, 2)}, {slots(0, 4)};"
        return [self.assembly(code, ["f32"] * 4, [*each.left, *each.right], each.sums) for each in fragments]

    def _bits(self, shift: int, mask: int) -> Val:
        return self.builder.arith("andi", self.builder.arith("shrui", self.number, shift), mask)

    def _address(self, tile: SharedTile, row: Val, is_second: Val, block_row: int, block_column: int) -> Val:
        """Of a row in a block of 16 x 16, and of its first piece or its second."""
        b, piece = self.builder, 2 * block_column
        swizzled = b.arith("xori", b.arith("xori", is_second, b.arith("andi", row, 7)), piece % 8)
        inside = b.arith("addi", b.arith("muli", row, ROW_BYTES), b.arith("muli", swizzled, 16))
        return b.arith(
            "addi", b.arith("addi", tile.address, inside), piece // 8 * PANEL_BYTES + block_row * DEPTH * ROW_BYTES
        )

    def _add_row(self, left: Sequence[Val], blocks: list[list[Val]], sums: Sequence[Val]) -> list[Val]:
        halves = [block[first : first + 2] for block in blocks for first in (0, 2)]
        parts = self.multiply([Fragments(left, right, sums[4 * n : 4 * n + 4]) for n, right in enumerate(halves)])
        return [value for part in parts for value in part]

    def dot(self, pairs: Sequence[tuple[SharedTile, SharedTile]]) -> list[list[Val]]:
        b, results = self.builder, []
        left_row = b.arith("ori", self._bits(1, 48), self._bits(0, 15))
        right_row = b.arith("ori", self._bits(1, 8), self._bits(0, 7))
        for left, right in pairs:
            sums = [b.constant(0, "f32")] * (TILE // 2)
            for step in range(padded(left.columns) // DEPTH):
                addresses = [self._address(left, left_row, self._bits(4, 1), 0, step)]
                addresses += [self._address(right, right_row, self._bits(3, 1), n, step) for n in range(TILE // DEPTH)]
                first, *blocks = self.load_matrices(addresses, transposed=False)
                sums = self._add_row(first, blocks, sums)
            results.append(sums)
        return results

    def dot_add(self, triples: Sequence[tuple[Sequence[Val], Sequence[Val], SharedTile]]) -> list[list[Val]]:
        results, row, is_second = [], self._bits(0, 15), self._bits(4, 1)
        for sums, packed, tile in triples:
            for step in range(TILE // DEPTH):
                addresses = [self._address(tile, row, is_second, step, n) for n in range(2 * len(sums) // DEPTH)]
                sums = self._add_row(packed[4 * step : 4 * step + 4], self.load_matrices(addresses, True), sums)
            results.append(list(sums))
        return results
