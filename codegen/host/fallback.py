"""Runs a fusion group in PyTorch, for when its kernel does not compile."""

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
    assert group.body is not None
    names = sorted(group.symbols) if symbols is None else symbols
    sizes = [Value("int", attrs={attr.SIZE: name}) for name in names]
    body = Graph([*group.body.args, *sizes], group.body.nodes, group.body.outputs)
    kernels = {op: _StandIn(op) for op in body.nodes if op.body}  # attention as a root
    _, run = write_function("fallback", HostPlan(body, Target()), (), kernels, trusts_arguments=True)
    first, last = len(group.args), len(group.args) + len(group.results)

    def launch(*args: Any) -> None:
        # A result may share an operand's storage, so none is written until all have been computed.
        for result, computed in zip(args[first:last], run([*args[:first], *args[last:]]), strict=True):
            fill(result, computed)

    return launch


class _StandIn:
    def __init__(self, node: Node) -> None:
        self.symbols, self.run = sorted(node.symbols), in_pytorch(node)

    def __call__(self, *args: Any) -> None:
        self.run(*args)
