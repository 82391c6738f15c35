"""Draws dropout's mask for one tile. `dialects/attention/dropout.py` says which bits belong to each weight."""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.backends.attention.block import Block, Tile
from fusecut.codegen.kernel import philox
from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.tiles.accumulator import half_of
from fusecut.dialects.attention import dropout
from fusecut.dialects.attention.dropout import SPAN
from fusecut.dialects.attention.ops import TILE


class Dropout:
    def __init__(self, block: Block) -> None:
        self.block, self.builder = block, block.builder
        self.key = philox.halves(block.builder, block.load("seed", 0)) if block.problem.dropout else None
        self.scale = dropout.scale(block.problem.dropout)

    def apply(self, tile: Tile, values: Sequence[Val]) -> list[Val]:
        """Zeros in place of the dropped values. The others are not scaled."""
        if self.key is None:
            return list(values)
        b, limit = self.builder, dropout.threshold(self.block.problem.dropout) << 16
        draw = self._by_keys if self.block.plan.rows_are_keys else self._by_queries
        bits = [each for span in range(0, TILE, SPAN) for each in draw(tile, b.arith("addi", tile.first, span))]
        tops = (word if is_upper else b.arith("shli", word, 16) for word, is_upper in bits)
        return [b.select(b.compare("uge", top, limit), value, 0.0) for top, value in zip(tops, values, strict=True)]

    def _words(self, tile: Tile, query: Val, key: Val) -> list[Val]:
        b, block = self.builder, self.block
        assert self.key is not None

        def squeezed(position: Val, shift: int) -> Val:
            outer = b.arith("shli", b.arith("shrui", position, 4), 3 - shift)
            return b.arith("ori", outer, b.arith("shrui", b.arith("andi", position, 7), shift))

        counter = squeezed(key, 1), squeezed(query, 0), block.word(tile.head), block.word(block.batch)
        return philox.block(b, self.key, counter, dropout.ROUNDS)

    def _by_queries(self, tile: Tile, first: Val) -> list[tuple[Val, int]]:
        """For eight elements: the word, and whether its upper half counts."""
        words = self._words(tile, self.block.rows[0], self.builder.arith("addi", first, self.block.column))
        return [(words[element % 2 * 2 + element // 4], half_of(element)) for element in range(8)]

    def _by_keys(self, tile: Tile, first: Val) -> list[tuple[Val, int]]:
        """The threads of two adjacent keys need the same two blocks, so each draws one and they trade halves."""
        b, block = self.builder, self.block
        parity = b.arith("andi", block.rows[0], 1)
        is_odd = b.compare("ne", parity, 0)
        words = self._words(tile, b.arith("addi", b.arith("addi", first, block.column), parity), block.rows[0])
        traded = [block.cores.swap_words(b.select(is_odd, words[half], words[2 + half]), 4) for half in (0, 1)]
        by_query = [
            [b.select(is_odd, traded[half], words[half]) for half in (0, 1)],
            [b.select(is_odd, words[2 + half], traded[half]) for half in (0, 1)],
        ]
        return [(by_query[element % 2][half_of(element)], element // 4) for element in range(8)]
