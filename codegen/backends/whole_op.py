"""The kernel of an op that has a schedule of its own and no loop body. Its last buffer is its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from fusecut.codegen.backends.loops.variants import GENERATORS
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.kernel import AligningKernel, Kernel, Variants, shared_variants
from fusecut.codegen.kernel.stages import Piece, Stage
from fusecut.codegen.kernel.variant import Variant
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body
from fusecut.dialects.target import Target

THREADS = 128


class Threads(Protocol):
    def pieces(self) -> Iterable[Piece]: ...


class WholeOp(Variants):
    """`threads` takes the primitives and this."""

    def __init__(
        self, threads: Callable[..., Threads], op: Any, layouts: tuple[Layout, ...], settings: tuple, target: Target
    ) -> None:
        body = Body({}, {}, (), layouts, layouts[0].device, target)
        super().__init__(f"fusecut_{op.overloadpacket.__name__}", [body])
        self.threads, self.op, self.layouts, self.settings = threads, op, layouts, settings

    @staticmethod
    def kernel(node: Node, target: Target, fallback: Callable[[], Any], threads: Any, settings: tuple = ()) -> Kernel:
        key = threads, node.target, tuple(x.layout.at(0) for x in (*node.operands, node.result)), settings, target
        return AligningKernel.of(node, shared_variants.get(key, lambda: WholeOp(*key)), fallback)

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        generator, assumptions = GENERATORS[self.bodies[0].processor.generator], Assumptions(values)
        wide = not all(assumptions.is_narrow(each.extent) for each in self.layouts)
        primitives = generator.primitives(self.bodies, {}, wide)
        for buffer, layout in enumerate(self.layouts):
            length = primitives.indices.subscript(layout.extent)
            primitives.interface.bind(buffer, stored_element(layout.dtype), length, buffer == len(self.layouts) - 1)
        stage = Stage(self.bodies, THREADS, lambda primitives: self.threads(primitives, self).pieces())
        return Variant((stage.emit(self.name, primitives),), (), assumptions, (), generator)
