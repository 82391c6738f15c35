"""form-attention: puts each attention's steps, and the ops between them, into ops that store no scores.

    %s = fusecut.scores %q, %k                  %marks = "fusecut.attention"(%ids) ({ ... fusecut.tiles })
    %m = torch.aten.where (%ids), %s, -inf  ->  %o = "fusecut.attention"(%q, %k, %v, %ids, %marks) ({
    %o = fusecut.attend %m, %v                         fusecut.scores, torch.aten.where, fusecut.attend })

Forward, the queries' gradient, and those of keys and values become one op each, with a copy of the score function.
Without tensor-core kernels there are no marks, and backward is one op. A tensor that spans both queries and keys is
computed inside, if its op is pointwise or a gather from a small table. Layers with the same mask share its marks.
Steps that cannot be joined stay, and run on whole matrices.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import cache

import torch

from fusecut.codegen.backends.attention import schedule
from fusecut.dialects import facts
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.masks import Mask
from fusecut.dialects.attention.problem import describe, marks_sizes, structure
from fusecut.dialects.attention.scores import GRADIENT, KEY, QUERY, SCORE, ScoreElements
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_GRADIENTS = (ops.QUERY_GRADIENT, ops.KEY_GRADIENT)


def run(module: Module, options: Options) -> None:
    for function in module.functions.values():
        if any(node.target == ops.SCORES for node in function.nodes):
            with Builder(function) as builder:
                _Former(builder, module.target).run()
                builder.restore_order()
                builder.remove_dead()


def _can_inline(node: Node) -> bool:
    if node.target in (graph.DRAW, graph.PACK_BITS, *facts.POOLING) or attr.SNAPSHOT in node.attrs:
        return False
    return facts.kind_of(node) in (Kind.POINTWISE, Kind.GATHER) and facts.why_not_fusable(node) is None


def _gathers_from_as_much(node: Node) -> bool:
    if node.target != aten.gather.default or node.result.layout.rank < 2:
        return False
    rows, table = expr.product(node.result.layout.sizes[:-1]), node.args[0]
    return expr.example(table.root.layout.numel) >= expr.example(rows * table.layout.sizes[-1])


def _reorders(view: Node) -> bool:
    before, after = view.args[0].layout, view.result.layout
    return before.is_contiguous and not after.is_contiguous


class _Former:
    def __init__(self, builder: Builder, target: Target) -> None:
        self.builder, self.target = builder, target
        self.position = {node: number for number, node in enumerate(builder.nodes)}
        # The values that have an element for each score, by the step that they follow from.
        self.follows: dict[Value, Node] = {}
        # Constants and positions, which cost less to compute than to load.
        self.free: set[Value] = set()
        # Biases gathered from a table with a row for each query, and what follows from those. Computed inside, they
        # would spare no memory and take ten times as long as a dense bias.
        self.gathered: set[Value] = set()
        for node in builder.nodes:
            if _can_inline(node) and (
                _gathers_from_as_much(node) or any(x.root in self.gathered for x in node.operands)
            ):
                self.gathered.add(node.result)
            found = [self.follows[operand] for operand in node.operands if operand in self.follows]
            if node.target in (ops.SCORES, ops.SCORE_GRADIENT):
                self.follows[node.result] = node
            elif node.is_view and found and found[0].target == ops.SCORE_GRADIENT and _reorders(node):
                continue  # it leads to a bias's gradient, as a table's with the heads innermost
            elif found and (node.is_view or facts.kind_of(node) is Kind.POINTWISE):
                self.follows[node.result] = max(found, key=self.position.__getitem__)
            elif _can_inline(node) and all(value.root in self.free for value in node.operands if value.layout):
                is_cheap = not node.result.layout.dtype.is_floating_point or node.result.layout.numel == 1
                self.free.update([node.result] if is_cheap or node.target == aten.full.default else [])
        self.marks: dict[tuple, Value] = {}
        self.aligned = cache(self._aligned)

    def run(self) -> None:
        for steps in self.kernels():
            try:
                self.form(steps)
            except Unfusable as reason:
                for step in steps:
                    step.attrs[attr.REASON] = f"it stores its scores, as {reason}"

    def kernels(self) -> Iterable[list[Node]]:
        """The last steps of each op to be formed. Gradients go together, but for the queries' on tensor cores."""
        found: dict[object, list[Node]] = {}
        for node in self.builder.nodes:
            if node.target in (ops.ATTEND, ops.VALUE_GRADIENT, *_GRADIENTS):
                source = self.follows.get(node.arg("gradient"), node)
                is_alone = source.arg("rows") is None or (node.target == ops.QUERY_GRADIENT and self.is_tiled(source))
                found.setdefault(node if is_alone else source.arg("rows"), []).append(node)
        return found.values()

    def is_tiled(self, step: Node) -> bool:
        """Whether the attention of a step that reads scores runs on tensor cores."""
        matmul, value = self.follows.get(step.arg("scores")), step.arg("value") or step.arg("grad")
        if matmul is None or matmul.target != ops.SCORES:
            return False
        layout = matmul.arg("query").layout
        key_size, value_size = layout.sizes[3], value.layout.sizes[3]
        if not isinstance(key_size, int) or not isinstance(value_size, int):
            return False
        return schedule.can_run(key_size, value_size, layout.dtype, self.target.processor(layout.device))

    def inlines(self, root: Value, offset: Size) -> bool:
        assert root.node is not None
        if root in self.follows and not _can_inline(root.node):
            raise Unfusable(f"`{root.node.name}` cannot run inside a kernel")
        spans_both, stays = {QUERY, KEY} <= expr.symbols(offset), root in self.gathered
        return root in self.follows or root in self.free or (spans_both and _can_inline(root.node) and not stays)

    def form(self, steps: list[Node]) -> None:
        source = self.follows.get(steps[0].arg("gradient"), steps[0])
        if (scores := source.arg("scores")) is None:
            raise Unfusable("it does not follow from a softmax")
        elements = ScoreElements(scores, self.inlines)
        elements.element(scores)
        if SCORE not in elements.leaves:
            raise Unfusable("something that needs other scores stands between its matmul and its softmax")
        forward = self.ops_of(elements)
        stored = [value for step in steps if step.target == ops.QUERY_GRADIENT for value in self.for_biases(step)]
        for value in (*stored, *filter(None, (step.arg("gradient") for step in steps))):
            elements.element(value)
        if any(step.target in _GRADIENTS for step in steps) and GRADIENT not in elements.leaves:
            raise Unfusable("it does not follow from a softmax")

        sums = {value: total for value in stored if self.is_tiled(source) and (total := self.sum_of(value))}
        stored = [sums[value].result if value in sums else value for value in stored]
        results = [*(result for step in steps for result in step.results), *stored]
        body, operands = self.outline([*self.ops_of(elements), *steps, *sums.values()], results)
        mask = describe(body).mask  # before anything is added for an op that cannot be formed
        if self.is_tiled(source):
            matrices = {node.arg(name) for node in (*steps, *elements.leaves.values()) for name in ops.MATRICES}
            operands = [self.aligned(operand) if operand in matrices else operand for operand in operands]
            for arg, operand in zip(body.args, operands):
                arg.layout = operand.layout and operand.layout.at(0)
            operands.append(self.marks_of(forward, scores, mask, steps[0]))
            body.args.append(operands[-1].twin())
        last = max(steps, key=self.position.__getitem__)
        node = last.derive(graph.ATTENTION, operands, *(result.twin() for result in results))
        node.body = body
        if tangents := {number for op in body.nodes for number in op.attrs.get(attr.TANGENTS, ())}:
            node.attrs[attr.TANGENTS] = tuple(sorted(tangents))
        self.builder.insert(node, last)
        for old, new in zip(results, node.results):
            self.builder.replace(old, new, self.outside_readers(old) if old in stored and old in self.follows else None)

    def sum_of(self, gradient: Value) -> Node | None:
        """A float32 sum over the samples or heads that share a bias, if nothing else needs so large a tensor."""
        (total, *others), layout = self.outside_readers(gradient), gradient.layout
        if others or not total or total.target != aten.sum.dim_IntList or attr.DETERMINISTIC in total.attrs:
            return None
        is_large = bool(layout.symbols) or gradient.nbytes >= self.target.tuning.min_summed_score_bytes
        if not is_large or layout.rank != 4 or not facts.reduced_dims(total) <= {0, 1} or total.arg("dtype"):
            return None
        dims = sorted(facts.reduced_dims(total))
        wide = Layout.contiguous(
            [1 if n in dims else size for n, size in enumerate(layout.sizes)], torch.float32, layout.device
        )
        made = self.builder.add(total, total.target, [gradient, dims, True, torch.float32], wide)
        view = self.builder.add(
            total, graph.VIEW, [made], Layout.contiguous(total.result.layout.sizes, wide.dtype, wide.device)
        )
        self.builder.rewrite(total, graph.cast_arguments(view, total.result.layout.dtype), aten._to_copy.default)
        if view.layout == total.result.layout:
            self.builder.replace(total.result, view)
        return made.node

    def ops_of(self, elements: ScoreElements) -> list[Node]:
        return [*elements.leaves.values(), *dict.fromkeys(root.node for root, _ in elements.known if root.node)]

    def outside_readers(self, value: Value) -> list[Node | None]:
        """The readers of a gradient of scores that lead to something other than those of queries and keys."""
        users: list[Node | None] = [None] if value in self.builder.returned else []
        for user in self.builder.users[value]:
            follows = bool(user.results) and user.result in self.follows
            if (
                bool(self.outside_readers(user.result))
                if user.is_view and follows
                else not follows and user.target not in _GRADIENTS
            ):
                users.append(user)
        return users

    def for_biases(self, step: Node) -> list[Value]:
        """What a bias's gradient is summed from. The kernel for the queries' gradient stores it."""
        source = self.follows.get(step.arg("gradient"))
        found = (value for value, each in self.follows.items() if each is source and value.root is value)
        return [value for value in found if self.outside_readers(value)]

    def outline(self, nodes: Collection[Node], results: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """A copy of `nodes` as a body, and its operands. A step's matrices enter as views, all else as storage.

        The order follows from the ops alone, so equal layers get equal bodies.
        """
        mapping: dict[Value, Value] = {}
        arguments: dict[Value, Value] = {}
        views: dict[tuple, Value] = {}
        copies: list[Node] = []

        def argument(value: Value) -> Value:
            return arguments.setdefault(value, value.twin())

        def matrix(value: Value) -> Value:
            """Each step may have a view of its own of the same elements, as after `merge-matmuls`."""
            return argument(views.setdefault((value.root, value.offset, value.layout.at(0)), value))

        def bring(value: Value) -> Value:
            node = value.node
            if value in mapping:
                return mapping[value]
            if node is None or not (node.is_view or node in nodes):
                return argument(value)
            whole = list(map(node.arg, ops.OPERANDS)) if node.target in ops.STEPS else []
            operands = node.operands[:1] if node.is_view else node.operands
            given = {operand: matrix(operand) if operand in whole else bring(operand) for operand in operands}
            copies.append(node.copy_as_view(given) if node.is_view else node.copy(given))
            mapping.update((result, given[result]) for result in node.results)
            return mapping[value]

        outputs = list(map(bring, results))
        return Graph(list(arguments.values()), copies, outputs), list(arguments)

    def marks_of(self, forward: list[Node], scores: Value, mask: Mask, before: Node) -> Value:
        layout = scores.layout
        body, operands = self.outline(forward, [scores])
        matmul = next(node for node in body.nodes if node.target == ops.SCORES)
        unknown = Node(ops.UNKNOWN_SCORES, [list(layout.sizes), torch.device(layout.device)], matmul.results)
        sizes = marks_sizes(mask, layout.sizes)
        types = (
            Layout.contiguous(each, dtype, layout.device) for each, dtype in zip(sizes, (torch.uint8, torch.float32))
        )
        tiles = Node(ops.TILES, [*body.outputs, *sizes], list(map(Value, types)))
        nodes = [*(unknown if node is matmul else node for node in body.nodes), tiles]
        read = {operand for node in nodes for operand in node.operands}
        operands = [operand for operand, arg in zip(operands, body.args) if arg in read]
        body = Graph([arg for arg in body.args if arg in read], nodes, list(tiles.results))
        key = structure(body), *operands
        if key not in self.marks:
            results = [result.twin() for result in tiles.results]
            node = Node(graph.ATTENTION, operands, results, {attr.ORIGIN: "forward"}, before.source, body)
            self.marks[key] = self.builder.insert(node, before).result
        return self.marks[key]

    def _aligned(self, matrix: Value) -> Value:
        """The matrix, or a copy of it, in which each row starts a whole number of pieces after the first."""
        layout = matrix.layout
        steps = [matrix.offset, *(stride for size, stride in zip(layout.sizes[:3], layout.strides) if size != 1)]
        if layout.strides[3] == 1 and all(expr.exact_div(step, schedule.PIECE) is not None for step in steps):
            return matrix
        first = min(
            (user for user in self.builder.users[matrix] if user in self.position), key=self.position.__getitem__
        )
        dense = Layout.contiguous(layout.sizes, layout.dtype, layout.device)
        return self.builder.add(first, aten.clone.default, [matrix, torch.contiguous_format], dense)
