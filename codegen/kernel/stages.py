"""What a schedule returns: the stages of a kernel, each one dispatch whose workgroups are divided between pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusecut.codegen.kernel.emitter import Primitives
from fusecut.codegen.kernel.interface import Dispatch
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body


class Piece(NamedTuple):
    workgroups: Size
    emit: Callable[[Size], None]  # writes the code of one workgroup, given its number within the piece


class Stage(NamedTuple):
    bodies: Sequence[Body]
    threads: int
    pieces: Callable[[Any], Iterable[Piece]]  # given the primitives

    def emit(self, name: str, primitives: Primitives) -> Dispatch:
        b, indices = primitives.builder, primitives.indices
        pieces = list(self.pieces(primitives))
        total: Size = sum(piece.workgroups for piece in pieces)

        def choose(among: Sequence[Piece], workgroup: Size) -> None:
            """By halves, as every thread makes this choice."""
            number, early, late = indices.value(workgroup), among[: len(among) // 2], among[len(among) // 2 :]
            if not early:
                return late[0].emit(indices.named(number, late[0].workgroups))
            middle, rest = (sum(piece.workgroups for piece in half) for half in (early, late))
            is_early = b.compare("ult", number, indices.value(middle))
            b.when(is_early, lambda: choose(early, indices.named(number, middle)))
            b.when(b.arith("xori", is_early, True), lambda: choose(late, indices.named(number, middle + rest) - middle))

        primitives.each_workgroup(total, partial(choose, pieces) if pieces else lambda workgroup: None)
        return primitives.interface.dispatch(name, total, self.threads)
