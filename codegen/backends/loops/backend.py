"""The backend for fusion groups: a loop kernel of our own, which IREE compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.loops.kernel import Kernel, variants_of_group
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.target import Target


class LoopBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target == graph.GROUP

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        return Kernel.of(node, variants_of_group(node, target), fallback)
