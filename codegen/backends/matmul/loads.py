"""An epilogue's loads from global memory, which start some steps before they are needed.

The assembler moves a read-only load down to its first use, where the few threads of an epilogue then wait for it. It
cannot move an ordinary one past a store.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusecut.codegen.backends.matmul.problem import PIECE, Problem
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.builder import Val, vector_type
from fusecut.codegen.kernel.emitter import Emitter, Step
from fusecut.codegen.kernel.memory import known_factor
from fusecut.codegen.tiles.cores import LOADED_WORDS, TensorCores
from fusecut.dialects.ir import expr
from fusecut.dialects.scalar.terms import Term


class Loads:
    """Those of aligned pieces that differ between rows. A step's are one list of words."""

    def __init__(self, cores: TensorCores, emitter: Emitter, problem: Problem) -> None:
        self.cores, self.emitter, (*_, self.vector) = cores, emitter, problem.column_axes
        self.counts = {x: x.dtype.itemsize * PIECE // 4 for x in problem.wide_loads(emitter.body) if self._is_whole(x)}
        self.words = sum(self.counts.values())

    def _is_whole(self, load: Term) -> bool:
        is_plain = load.dtype.itemsize in (2, 4) and not any(self.vector in self.emitter.axes_of[x] for x in load.args)
        start = load.data.offset - expr.symbol(self.vector)
        return is_plain and self.emitter.body.step(load, self.vector) == 1 and known_factor(start) % PIECE == 0

    def start(self, step: Step, is_needed: Val | None = None, instead: Sequence[Val] = ()) -> list[Val]:
        """Unless `is_needed`, it loads nothing and gives the words `instead`."""
        words: list[Val] = []
        for load, count in self.counts.items():
            affine = self.cores.indices.affine(self.emitter.offset(load, step.point))
            assert affine
            for word in range(0, count, LOADED_WORDS):
                at, kept = affine[0] + word * PIECE // count, instead[len(words) :][:LOADED_WORDS]
                words += self.cores.load_words(load.data.buffer, at, is_needed, kept)
        return words

    def bind(self, step: Step, words: Sequence[Val]) -> None:
        b = self.cores.builder
        for load, count in self.counts.items():
            own, words, element = b.pack(words[:count]), words[count:], stored_element(load.dtype)
            text = f"llvm.bitcast {own} : {own.type} to {vector_type(element, PIECE)}"
            self.emitter.bind(load, step.point, b.op(text, element, PIECE))
