"""Runs an op or a fusion group in PyTorch, for when its kernel does not compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusecut.codegen.host.plan import HostPlan
from fusecut.codegen.host.writer import write_function
from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.target import Target
from fusecut.runtime.host_support import fill


def in_pytorch(group: Node, symbols: Sequence[str] | None = None) -> Callable[..., None]:
    """A callable that takes what the kernel takes: operands, allocated results, and the values of `symbols`."""
    names, whole = sorted(group.symbols) if symbols is None else symbols, group.body or _as_a_body(group)
    sizes = [Value("int", attrs={attr.SIZE: name}) for name in names]
    body = Graph([*whole.args, *sizes], whole.nodes, whole.outputs)
    kernels = {op: _StandIn(op) for op in body.nodes if op.body}  # attention as a root
    _, run = write_function("fallback", HostPlan(body, Target()), (), kernels, trusts_arguments=True)
    first, last = len(whole.args), len(whole.args) + len(group.results)

    def launch(*args: Any) -> None:
        # A result may share an operand's storage, so none is written until all have been computed.
        for result, computed in zip(args[first:last], run([*args[:first], *args[last:]]), strict=True):
            fill(result, computed)

    return launch


def _as_a_body(node: Node) -> Graph:
    args = [each.twin() for each in node.operands]
    copy = node.copy(dict(zip(node.operands, args)))
    return Graph(args, [copy], list(copy.results))


class _StandIn:
    def __init__(self, node: Node) -> None:
        self.symbols, self.run = sorted(node.symbols), in_pytorch(node)

    def __call__(self, *args: Any) -> None:
        self.run(*args)
