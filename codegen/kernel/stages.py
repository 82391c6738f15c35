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

        def choose(workgroup: Size) -> None:
            for piece in pieces:
                number = indices.value(workgroup)
                mine = b.compare("ult", number, indices.value(piece.workgroups)) if len(pieces) > 1 else None
                b.when(mine, partial(piece.emit, indices.named(number, piece.workgroups)))
                workgroup = indices.named(number, total) - piece.workgroups

        primitives.each_workgroup(total, choose)
        return primitives.interface.dispatch(name, total, self.threads)
