"""Loads and stores at polynomial offsets: one vector access where lanes are adjacent, else one access for each lane."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from fusecut.codegen.kernel.builder import Builder, Val, bits, vector_type
from fusecut.codegen.kernel.indices import Indices, unclamped
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size


def element_of(memory: Val) -> str:
    return memory.element.removesuffix(">").split(",")[0].partition("x")[2]


def known_factor(position: Size) -> int:
    """A number that always divides `position`. 0 if the position is 0."""
    return math.gcd(*expr.terms(position).values())


class Tile(NamedTuple):
    """Says that a thread also visits the neighbours along a second axis: this is row `row` of `rows`."""

    row: int
    rows: int


class Memory:
    def __init__(self, builder: Builder, indices: Indices, alignment: int, has_vector_registers: bool) -> None:
        """`alignment` is what each buffer's first byte is known to have; 0 for only that of an element."""
        self.builder, self.indices, self.alignment = builder, indices, alignment
        self.column = builder.column_by_shuffles if has_vector_registers else builder.column

    def _promise(self, memory: Val, first: Size) -> str:
        size = bits(element_of(memory)) // 8
        return f"<{{alignment = {math.gcd(self.alignment or size, known_factor(first) * size)} : i64}}>"

    def read(self, memory: Val, first: Size, lanes: int = 1, again: bool = False) -> Val:
        """Adjacent elements. With `again`, an earlier read of them is not reused."""
        b, element, at = self.builder, element_of(memory), self.indices.subscript(first)
        emit = b.effect if again else b.op
        if lanes == 1:
            return emit(f"memref.load {memory}[{at}] : {memory.type}", element)
        signature = f"({memory.type}, index) -> {vector_type(element, lanes)}"
        return emit(f'"vector.load"({memory}, {at}) {self._promise(memory, first)} : {signature}', element, lanes)

    def write(self, memory: Val, first: Size, value: Val) -> None:
        at = self.indices.subscript(first)
        if value.lanes == 1:
            self.builder.do(f"memref.store {value}, {memory}[{at}] : {memory.type}")
        else:
            signature = f"({value.type}, {memory.type}, index) -> ()"
            self.builder.do(f'"vector.store"({value}, {memory}, {at}) {self._promise(memory, first)} : {signature}')

    def each_lane(self, offset: Size, lanes: int) -> list[Size]:
        if affine := self.indices.affine(offset):
            return [affine[0] + affine[1] * lane for lane in range(lanes)]
        offsets = self.indices.value(offset)
        return [self.indices.named(self.builder.lane(offsets, lane), 1 << 62) for lane in range(lanes)]

    def load(self, memory: Val, offset: Size, readable: Size = 0, tile: Tile | None = None) -> Val:
        """A lane whose position is clamped may get any of the first `readable` elements in place of its own."""
        b, indices = self.builder, self.indices
        lanes = indices.lanes(offset)
        if lanes == 1:
            return self.read(memory, offset)
        first, step = indices.affine(offset) or (0, 0)
        if step == 1:
            return self.read(memory, first, lanes)
        if step == -1:
            return b.shuffle(self.read(memory, first - lanes + 1, lanes), range(lanes - 1, -1, -1))
        if tile and step != 0:
            starts = self.each_lane(offset - tile.row, lanes)
            return self.column([self.read(memory, start, tile.rows) for start in starts], tile.row)

        def gather() -> Val:
            return b.pack([self.read(memory, position) for position in self.each_lane(offset, lanes)])

        free, clamps = unclamped(offset, indices.varies)
        first, step = indices.affine(free) or (0, 0)
        ends = [(indices.affine(position), limit) for position, limit in clamps]
        if step != 1 or not all(affine for affine, _ in ends):
            return gather()
        if expr.in_range(free, readable, indices.ranges):
            return self.read(memory, first, lanes)
        inside = b.both(
            *(
                b.compare("ult", indices.value(affine[0] + affine[1] * lane), indices.value(limit))
                for affine, limit in ends
                if affine
                for lane in (0, lanes - 1)
            )
        )
        assert inside is not None
        return b.either(inside, partial(self.read, memory, first, lanes), gather)

    def store(self, memory: Val, offset: Size, value: Val, put: Callable[[Val, Size, Val], None] | None = None) -> None:
        """`put` writes adjacent elements, where that is more than a plain write."""
        b, put = self.builder, put or self.write
        lanes = max(self.indices.lanes(offset), value.lanes)
        first, step = self.indices.affine(offset) or (0, 0)
        if step == 1:
            put(memory, first, b.splat(value, lanes))
        else:
            for lane, position in enumerate(self.each_lane(offset, lanes)):
                put(memory, position, b.lane(value, lane))

    def store_transposed(self, memory: Val, offset: Size, rows: Iterable[Val]) -> None:
        """Stores a tile whose rows lie one element apart."""
        lanes = self.indices.lanes(offset)
        rows = [self.builder.splat(row, lanes) for row in rows]
        for lane, first in enumerate(self.each_lane(offset, lanes)):
            self.write(memory, first, self.column(rows, lane))
