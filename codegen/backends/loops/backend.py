"""The backend for fusion groups: a loop kernel of our own, which IREE compiles."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.loops.variants import make_variant
from fusecut.codegen.kernel.kernel import Kernel, Variants, shared_variants
from fusecut.codegen.kernel.variant import Variant
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.loops import lowering
from fusecut.dialects.loops.body import Body
from fusecut.dialects.target import Target

_MAX_NAMED_OPS = 5


def name_of(node: Node, prefix: str = "fusecut") -> str:
    assert node.body is not None
    ops = (op for op in node.body.nodes if not op.is_view and op.target not in graph.ROOTS)
    names = list(dict.fromkeys(re.sub(r"\W", "_", op.name.split(".")[1]).strip("_") for op in ops))
    telling = [name for name in names if name not in ("to_copy", "clone", "full")] or names
    return "_".join([prefix, *telling[-_MAX_NAMED_OPS:]])


def shared_buffers(node: Node) -> dict[int, int]:
    """Buffer -> the result that is written in its memory, for every buffer of an in-place update."""
    shared: dict[int, int] = {}
    for result, operand in enumerate(node.attrs.get(attr.WRITES, ()), len(node.args)):
        if operand >= 0:
            same = (number for number, arg in enumerate(node.args) if arg.root is node.args[operand].root)
            shared |= dict.fromkeys((*same, result), result)
    return shared


class LoopVariants(Variants):
    def __init__(self, name: str, bodies: Sequence[Body], shared: Mapping[int, int] | None = None) -> None:
        super().__init__(name, bodies)
        self.shared = shared or {}

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        return make_variant(self.name, self.bodies, self.shared, values, misaligned)


def variants_of_group(node: Node, target: Target) -> LoopVariants:
    body, shared = node.body, shared_buffers(node)
    assert body is not None
    found = shared_variants.get(
        (lowering.structure(body), attr.lowering_key(node.attrs), target, *shared.items()),
        lambda: LoopVariants(name_of(node), lowering.lower(body, target, node.attrs.get(attr.PARTS, ())), shared),
    )
    assert isinstance(found, LoopVariants)
    return found


class LoopBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target == graph.GROUP and not node.root

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        return Kernel.of(node, variants_of_group(node, target), fallback)
