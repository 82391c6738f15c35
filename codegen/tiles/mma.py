"""`dot` on any GPU since Ampere: each warp loads fragments, and multiplies 16 x 16 by 16 x 8 at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.cores import DEPTH, TILE, SharedTile, TensorCores, padded, slots


class Fragments(NamedTuple):
    left: Sequence[Val]  # four words
    right: Sequence[Val]  # two words
    sums: Sequence[Val]  # four floats


class Mma(TensorCores):
    def multiply(self, fragments: Sequence[Fragments]) -> list[list[Val]]:
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{self.half}.{self.half}.f32"
        code = f"{name} {slots(0, 4)}, {slots(4, 4)}, {slots(8, 2)}, {slots(0, 4)};"
        return [self.assembly(code, ["f32"] * 4, [*each.left, *each.right], each.sums) for each in fragments]

    def _add_row(self, left: Sequence[Val], blocks: list[list[Val]], sums: Sequence[Val]) -> list[Val]:
        halves = [block[first : first + 2] for block in blocks for first in (0, 2)]
        parts = self.multiply([Fragments(left, right, sums[4 * n : 4 * n + 4]) for n, right in enumerate(halves)])
        return [value for part in parts for value in part]

    def dot(self, left: SharedTile | Sequence[Val], right: SharedTile) -> list[Val]:
        b, words = self.builder, self.held(left) if isinstance(left, SharedTile) else left
        sums, row = [b.constant(0, "f32")] * (TILE // 2), b.arith("ori", self._bits(1, 8), self._bits(0, 7))
        for step in range(padded(right.columns) // DEPTH):
            addresses = [self._address(right, row, self._bits(3, 1), n, step) for n in range(TILE // DEPTH)]
            sums = self._add_row(words[4 * step :][:4], self.load_matrices(addresses, transposed=False), sums)
        return sums

    def dot_add(self, sums: Sequence[Val], packed: Sequence[Val], tile: SharedTile) -> list[Val]:
        row, is_second = self._bits(0, 15), self._bits(4, 1)
        for step in range(TILE // DEPTH):
            addresses = [self._address(tile, row, is_second, step, n) for n in range(2 * len(sums) // DEPTH)]
            sums = self._add_row(packed[4 * step : 4 * step + 4], self.load_matrices(addresses, True), sums)
        return list(sums)
