"""What a compiled graph holds, as plain data. Sizes are those of the traced call."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fusecut.codegen.host.program import Program
from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, Source, Value
from fusecut.frontend.record import Compiled
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.budget import describe
from fusecut.pipelines.options import Options

_COPIES = (graph.CLONE, graph.WRITE_BACK)
_NO_WORK = (Kind.HOST, Kind.ALLOCATION)


@dataclass(frozen=True)
class Kernel:
    function: str
    name: str
    ops: tuple[str, ...]
    bytes_read: int
    bytes_written: int
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Decision:
    """A value that is saved, recomputed or copied, or an op that runs in PyTorch."""

    function: str
    op: str
    type: str
    bytes: int
    reason: str
    source: Source | None

    @property
    def is_library_call(self) -> bool:
        return self.reason == facts.LIBRARY_CALL

    @property
    def is_as_fast(self) -> bool:
        """Whether no kernel of ours would beat PyTorch's."""
        return self.reason in (facts.LIBRARY_CALL, facts.NOTHING_TO_FUSE, facts.PLAIN_COPY)


@dataclass(frozen=True)
class MemoryStep:
    function: str
    op: str
    held: int  # what `memory_budget` bounds
    gradients: int
    source: Source | None


@dataclass(frozen=True)
class GraphReport:
    kernels: list[Kernel]
    saved: list[Decision]
    recomputed: list[Decision]
    copies: list[Decision]
    in_pytorch: list[Decision]
    memory: list[MemoryStep]
    # Beyond inputs, parameters and results.
    saved_bytes: int
    # `loaded`, `stored`, or `not cached` with the reason. And which repeated layers were traced once, if any.
    cache: str = ""
    # Why each process traces the graph before it can look it up, if it has to.
    why_traced: str = ""
    layers: str = ""
    # Empty on the CPU, and where a CUDA graph is tried.
    why_not_replayed: str = ""
    # How much of backward can skip padding. Empty where it is too small for that to pay.
    dead_rows: str = ""

    @property
    def peak_bytes(self) -> int:
        return max((step.held for step in self.memory), default=0)


def findings(compiled: Compiled, options: Options) -> GraphReport:
    has_budget = options.memory_budget is not None
    module, footprint = compiled.module, peak_memory.footprint(compiled.module)
    nodes = [(name, node) for name, function in module.functions.items() for node in function.nodes]
    names = {node: kernel.name for program in compiled.programs.values() for node, kernel in program.kernels.items()}
    # Only an op's first run keeps its checkpoint policy.
    ops = (op for _, node in nodes for op in _ops(node))
    checkpointed = {(op.name, op.source) for op in ops if op.attrs.get(attr.POLICY) in attr.RECOMPUTING}
    return GraphReport(
        [_kernel(name, node, names[node]) for name, node in nodes if node in names],
        list(_saved(module)),
        [
            _decision(name, op, _why_recomputed(op, checkpointed, has_budget))
            for name, node in nodes
            for op in _ops(node)
            if op.attrs.get(attr.RECOMPUTED) and op.target != graph.COUNTER
        ],
        [_decision(name, node, node.attrs.get(attr.REASON, "")) for name, node in nodes if node.target in _COPIES],
        [each for name, program in compiled.programs.items() for each in _in_pytorch(name, program)],
        [
            MemoryStep(function, names.get(node, node.name), held, gradients, node.source)
            for function, node, held, gradients in footprint.timeline
        ],
        footprint.saved,
        **compiled.notes,
        why_not_replayed=_why_not_replayed(compiled, options),
        dead_rows=compiled.dead_rows(),
    )


def _why_not_replayed(compiled: Compiled, options: Options) -> str:
    halves = [compiled.programs[name] for name in ("forward", "backward") if name in compiled.programs]
    if not halves[0].uses_a_gpu:
        return ""
    if not options.cuda_graphs:
        return "`cuda_graphs` is off"
    if (
        options.memory_budget is not None
        and (needed := peak_memory.peak_of_a_replay(compiled.module)) > options.memory_budget
    ):
        return f"that takes {describe(needed)}, which is over its memory budget"
    return next(filter(None, (program.why_not_captured() for program in halves)), "")


def _ops(node: Node) -> list[Node]:
    return [op for op in (node.body.nodes if node.body else [node]) if not op.is_view]


def _type(value: Value) -> str:
    if not value.layout:
        return value.kind
    return f"{str(value.layout.dtype).removeprefix('torch.')}{[expr.example(size) for size in value.layout.sizes]}"


def _decision(function: str, node: Node, reason: str) -> Decision:
    values = node.results or node.operands[:1]
    types = ", ".join(_type(value) for value in values if value.layout)
    return Decision(function, node.name, types, sum(value.nbytes for value in values), reason, node.source)


def _kernel(function: str, node: Node, name: str) -> Kernel:
    if node.body is None:
        sizes = (sum(each.nbytes for each in values) for values in (node.operands, node.results))
        return Kernel(function, name, (node.name,), next(sizes), next(sizes), tuple(filter(None, [node.source])))
    ops = _ops(node)
    read: dict[Value, int] = {}
    for op in ops:
        for value in (each for each in facts.operands_read(op) if each.root.node is None and each.layout):
            count = expr.example(value.layout.numel)
            if facts.kind_of(op) is Kind.GATHER and op.target != graph.PACK_BITS:  # one element for each that it makes
                count = min(count, expr.example(op.result.layout.numel))
            read[value.root] = min(read.get(value.root, 0) + count * value.layout.dtype.itemsize, value.root.nbytes)
    written = sum(_bytes_written(output) for output in node.body.outputs)
    sources = tuple(dict.fromkeys(op.source for op in ops if op.source))
    return Kernel(function, name, tuple(op.name for op in ops), sum(read.values()), written, sources)


def _bytes_written(result: Value) -> int:
    """An update writes no more than its window, nor more elements than it is given."""
    node = result.node
    if node is None or node.target != graph.UPDATE:
        return result.nbytes
    given = [expr.example(value.layout.numel) for value in facts.operands_read(node) if value.layout]
    is_copy = node.overload == facts.aten.copy_.default
    window = expr.example(node.window.numel)
    return (window if is_copy else min(window, max(given, default=window))) * result.layout.dtype.itemsize


def _producer(value: Value) -> Node | None:
    root = value.root
    node = root.node
    return node.body.outputs[node.results.index(root)].root.node if node and node.body else node


def _saved(module: Module) -> Iterator[Decision]:
    """What a region saves is among the results of its call."""
    forward, backward = module.functions["forward"], module.functions.get("backward")
    for value, arg in signature.saved_pairs(forward, backward) if backward else ():
        if attr.REASON not in arg.attrs:
            continue
        op = _producer(value)
        name, source = (op.name, op.source) if op else ("argument", _first_reader(forward, value.root))
        yield Decision("forward", name, _type(value), value.nbytes, arg.attrs[attr.REASON], source)


def _first_reader(function: Graph, argument: Value) -> Source | None:
    return next((node.source for node in function.nodes if argument in node.operands), None)


def _why_recomputed(op: Node, checkpointed: Collection[tuple[str, Source | None]], has_budget: bool) -> str:
    if op.target == graph.UNPACK_BITS:
        return "the mask is saved as bits"
    if (op.name, op.source) in checkpointed:
        return "it is in a checkpointed region"
    if op.target == graph.DRAW:
        return "the same numbers are drawn again from the saved state"
    return "cheaper to recompute than to save" + (", within the memory budget" if has_budget else "")


def _in_pytorch(function: str, program: Program) -> Iterator[Decision]:
    for node in program.graph.nodes:
        if node in program.kernels:
            if program.kernels[node].has_failed:
                yield from (_decision(function, op, "its kernel failed to compile") for op in _ops(node))
        elif not (node.is_view or node.callees or node.target in _COPIES or facts.kind_of(node) in _NO_WORK):
            yield _decision(
                function, node, node.attrs.get(attr.REASON) or facts.why_not_fusable(node) or facts.PLAIN_COPY
            )
