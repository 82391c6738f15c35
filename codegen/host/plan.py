"""What the host does to run a function, step by step. The Python writer, export, the memory model and the split
around a CUDA graph all follow it."""

from __future__ import annotations

from dataclasses import dataclass, field

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.registry import backend_for
from fusecut.dialects.ir import aliasing
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.target import Target


@dataclass
class Step:
    """One op that is not a view. Its results are allocated before anything is freed."""

    node: Node
    backend: Backend
    # The values that no later step reads, and the storages that die with them.
    last_uses: list[Value] = field(default_factory=list)
    frees: list[Value] = field(default_factory=list)


class HostPlan:
    """Views are made where they are used, so only the values that they are views of appear here."""

    def __init__(self, function: Graph, target: Target) -> None:
        self.function, self.target = function, target
        self.steps = [Step(node, backend_for(node, target)) for node in function.nodes if not node.is_view]
        # For each value, the first value in its storage.
        self.owner = aliasing.owners(function)
        values = {output.root for output in function.returned()}
        storages = {self.owner[value] for value in values}
        for step in reversed(self.steps):
            touched = dict.fromkeys([*(operand.root for operand in step.node.operands), *step.node.results])
            step.last_uses = [value for value in touched if value not in values]
            step.frees = list(dict.fromkeys(self.owner[v] for v in touched if self.owner[v] not in storages))
            values.update(step.last_uses)
            storages.update(step.frees)
        self.unused_arguments = [arg for arg in function.args if arg not in values]

    def written_arguments(self) -> set[int]:
        """The positions of the arguments that the function writes."""
        nodes = (step.node for step in self.steps)
        written = {self.owner[v] for n in nodes for v in (*aliasing.written_inputs(n), *aliasing.written_in_place(n))}
        return {position for position, arg in enumerate(self.function.args) if arg in written}
