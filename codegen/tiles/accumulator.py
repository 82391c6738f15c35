"""The result of a `dot`, which lies in the registers of a warpgroup: four warps of 16 rows each.

Value i of lane l is in row `l // 4 + 8 * (i // 2 % 2)` of its warp, and in column `2 * (l % 4) + 8 * (i // 4) + i % 2`.
So a thread has a part of two rows, its two halves, and four adjacent threads share a row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fusecut.codegen.kernel.builder import Val
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.kernel.emitter import Emitter, Step
from fusecut.codegen.kernel.indices import Point
from fusecut.codegen.tiles.cores import TensorCores
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body, Store
from fusecut.dialects.scalar.terms import Term


def half_of(element: int) -> int:
    return element // 2 % 2


def column_of(element: int) -> int:
    """Which of its thread's columns an element lies in."""
    return element // 4 * 2 + element % 2


def distance_of(element: int) -> int:
    """The columns between its thread's first and an element."""
    return element // 4 * 8 + element % 2


def by_half(values: Sequence[Val]) -> list[list[Val]]:
    return [[value for element, value in enumerate(values) if half_of(element) == half] for half in (0, 1)]


class Accumulators:
    """This thread's part of the accumulators whose first row is `first_row`."""

    def __init__(self, cores: TensorCores, first_row: Val, threads: int) -> None:
        self.cores, self.threads, b = cores, threads, cores.builder
        self.lane = b.arith("andi", cores.number, WARP - 1)
        row = b.arith("ori", b.arith("andi", b.arith("shrui", cores.number, 1), 48), b.arith("shrui", self.lane, 2))
        self.rows = [b.arith("addi", b.arith("addi", first_row, row), 8 * half) for half in (0, 1)]
        self.column = b.arith("muli", b.arith("andi", self.lane, 3), 2)

    def across_rows(self, combine: Callable[[Val, Val], Val], of_halves: Sequence[Val]) -> list[Val]:
        """Joins a value for each half with those of the threads that share its row."""
        return self.cores.join(of_halves, [combine] * len(of_halves), 1, 4, self.threads)

    def scaled(self, values: Sequence[Val], of_halves: Sequence[Val]) -> list[Val]:
        return [self.cores.builder.arith("mulf", value, of_halves[half_of(n)]) for n, value in enumerate(values)]

    def packed(self, values: Sequence[Val]) -> list[Val]:
        """In half precision, as the left factor of `dot_add`."""
        return list(map(self.cores.pack, values[::2], values[1::2]))

    def store(
        self,
        values: Sequence[Val],
        factors: Sequence[Val | float],
        has_row: Callable[[Val], Val | None],
        write: Callable[[Size, Size, Val], None],
    ) -> None:
        """Each half times its factor. `write` gets a row, a column, and the two elements there in half precision."""
        cores, b = self.cores, self.cores.builder

        def store_row(half: int) -> None:
            column = 2 * cores.position(b.arith("andi", self.lane, 3))
            for first in range(2 * half, len(values), 4):
                word = cores.pack(*(b.arith("mulf", value, factors[half]) for value in values[first : first + 2]))
                place = cores.position(self.rows[half]), column + distance_of(first)
                write(*place, b.op(f"llvm.bitcast {word} : i32 to vector<2xi16>", "i16", 2))

        for half in (0, 1):
            b.when(has_row(self.rows[half]), partial(store_row, half))


class Mapped:
    """A scalar body, evaluated at the points of a thread's elements. Accumulators stand for some of its terms."""

    def __init__(self, cores: TensorCores, body: Body, points: Sequence[Point]) -> None:
        self.emitter, self.points = Emitter(cores, body), points

    def bind(self, term: Term, values: Sequence[Val]) -> None:
        for point, value in zip(self.points, values, strict=True):
            self.emitter.bind(term, point, value)

    def each(self, term: Term) -> list[Val]:
        return [self.emitter.value(term, point) for point in self.points]

    def store(self, stores: Sequence[Store], conditions: Sequence[Sequence[Val | None]]) -> None:
        """At each point whose conditions hold."""
        for point, holding in zip(self.points, conditions, strict=True):
            self.emitter.store(stores, [Step(point, 1, self.emitter.builder.both(*holding))])
