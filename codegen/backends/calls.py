"""The backend for calls: of custom ops, Triton kernels and other Python callables, and of the module's functions."""

from __future__ import annotations

from fusecut.codegen.backends.base import Backend
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.target import Target


class CallBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target == graph.CALL or node.target in graph.CALLEES

    def busy_seconds(self, node: Node, target: Target) -> float:
        return node.attrs.get(attr.NANOSECONDS, 0) * 1e-9

    def can_capture(self, node: Node) -> bool:
        """A branch or a loop reads its condition on the host, and a Python callable may do anything."""
        return node.target == graph.INVOKE or bool(node.attrs.get(attr.CAPTURABLE))
