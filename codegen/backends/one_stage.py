"""Kernels of one launch whose threads read their operands themselves, beside what a body may do."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from fusecut.codegen.backends.loops.variants import GENERATORS
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.kernel import Variants
from fusecut.codegen.kernel.stages import Stage
from fusecut.codegen.kernel.variant import Variant, magnitudes
from fusecut.dialects.ir.layout import Layout


class OneStage(Variants):
    def __init__(
        self, name: str, stage: Stage, operands: Iterable[tuple[int, Layout]], written: Collection[int] = ()
    ) -> None:
        """Each of the `operands` is a buffer, and the part of it that the threads reach."""
        super().__init__(name, stage.bodies)
        self.stage, self.operands, self.written = stage, list(operands), written

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        generator, assumptions = GENERATORS[self.bodies[0].processor.generator], Assumptions(values)
        primitives = generator.primitives(self.bodies, {}, not all(map(assumptions.is_narrow, magnitudes(self.bodies))))
        for buffer, layout in self.operands:
            length = primitives.indices.subscript(layout.offset + layout.extent)
            primitives.interface.bind(buffer, stored_element(layout.dtype), length, buffer in self.written)
        return Variant((self.stage.emit(self.name, primitives),), (), assumptions, (), generator)
