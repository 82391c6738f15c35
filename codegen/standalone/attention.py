"""`fusecut.attention` in an exported module: a loop over blocks of queries, as in `backends/attention/blocked.py`.

The heads that share keys count as more rows of one matmul, so no key is repeated.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fusecut.codegen.backends.attention import blocked
from fusecut.codegen.backends.loops.variants import make_variant
from fusecut.codegen.standalone import library
from fusecut.codegen.standalone.steps import Steps, view
from fusecut.dialects.attention.problem import describe, structure
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node, Value
from fusecut.dialects.ir.layout import Layout

aten = torch.ops.aten
# Each result that is a matmul, with the square and the matrix that it multiplies.
_OF_QUERIES = {"output": ("weights", "value"), "query_gradient": ("gradient", "key")}
_OF_KEYS = {"key_gradient": ("gradient", "query"), "value_gradient": ("weights", "grad")}


def export(steps: Steps, node: Node) -> None:
    _Loop(steps, node).run()


class _Loop:
    def __init__(self, steps: Steps, node: Node) -> None:
        assert node.body is not None
        self.steps, self.text, self.node, self.problem = steps, steps.text, node, describe(node.body)
        self.structure = structure(node.body)
        buffers = [*node.args, *node.results]
        self.given = {name: buffers[number] for name, number in self.problem.named.items()}
        self.batch, self.heads, self.queries, self.keys = self.problem.sizes
        self.step = blocked.block_queries(self.problem.sizes, self.problem.device, steps.kernels.target.tuning)
        is_even = isinstance(self.step, int) and expr.mod(self.queries, self.step) == 0
        self.count = self.step if is_even else expr.symbol(blocked.COUNT)
        self.first = expr.symbol(blocked.START) - 1

    def run(self) -> None:
        steps, given = self.steps, self.given
        for result in self.node.results:
            steps.allocate(result)
        shared: dict[str, Value] = {name: self.widened(given[name]) for name in ("key", "value") if name in given}
        sums = {name: self.zeros(given[name].layout.sizes) for name in _OF_KEYS if name in given}
        with steps.loop(self.queries, self.step, [*self.node.results, *sums.values()]) as first:
            self.text.sizes[expr.symbol(blocked.START)] = self.text.size(first + 1)
            self.text.sizes[expr.symbol(blocked.COUNT)] = self.text.size(expr.minimum(self.step, self.queries - first))
            self.block(shared, sums)
        for name, total in sums.items():
            steps.storage[given[name]] = steps.copy(total, given[name].layout)

    def block(self, shared: dict[str, Value], sums: dict[str, Value]) -> None:
        given, problem = self.given, self.problem
        rows: dict[str, Value] = {
            name: self.widened(self.rows(given[name])) for name in ("query", "grad") if name in given
        }
        made = {"products": self.by_rows(rows["query"], shared["key"], is_transposed=True)}
        if problem.gradient:
            made["of_weights"] = self.by_rows(rows["grad"], shared["value"], is_transposed=True)
        made |= self.kernel(made)
        for name, (square, matrix) in _OF_QUERIES.items():
            if name in given:
                self.write(self.by_rows(made[square], shared[matrix]), given[name])
        for name, total in sums.items():
            left, right = (self.grouped(each, total) for each in (made[_OF_KEYS[name][0]], rows[_OF_KEYS[name][1]]))
            part = view(self.matmul(view(left, library.swapped(left.layout)), right), total.layout)
            self.steps.storage[total] = self.steps.apply(aten.add.Tensor, [total, part, 1], total.layout)

    def kernel(self, made: dict[str, Value]) -> dict[str, Value]:
        """Runs the score function and the softmax, or their gradients. Returns the squares that it writes."""
        kernels, node = self.steps.kernels, self.node
        body = blocked.body(self.problem, kernels.target, draws=True)
        variant = kernels.variant(
            self.structure, "fusecut_attention_block", lambda n: make_variant(n, [body], {}, None)
        )
        square = self.dense((self.batch, self.heads, self.count, self.keys))
        squares = {name: made.get(name) or Value(square) for name in blocked.SCRATCH}
        buffers = [*node.args, *node.results, *squares.values()]
        written = sorted({store.term.data.buffer for store in body.stores})
        for number in written:
            if buffers[number] not in self.steps.storage:
                self.steps.allocate(buffers[number])
        tensors = {number: self.steps.storage[buffers[number]] for number in written}
        self.steps.dispatch(variant, buffers, tensors, len(buffers), node.source)
        self.steps.storage.update((buffers[number], tensors[number]) for number in written)
        return squares

    def dense(self, sizes: Sequence[Size]) -> Layout:
        return Layout.contiguous(sizes, torch.float32, self.problem.device)

    def stored(self, op: object, args: list[object], layout: Layout) -> Value:
        self.steps.storage[result := Value(layout)] = self.steps.apply(op, args, layout)
        return result

    def zeros(self, sizes: Sequence[Size]) -> Value:
        return self.stored(aten.full.default, [list(sizes), 0, torch.float32, None, None, None], self.dense(sizes))

    def widened(self, matrix: Value) -> Value:
        layout = self.dense(matrix.layout.sizes)
        self.steps.storage[result := Value(layout)] = self.steps.copy(matrix, layout)
        return result

    def window(self, matrix: Layout) -> Layout:
        sizes = (*matrix.sizes[:2], self.count, matrix.sizes[3])
        return replace(matrix, sizes=sizes, offset=self.first * matrix.strides[2])

    def rows(self, matrix: Value) -> Value:
        return Node(graph.VIEW, [matrix], [Value(self.window(matrix.layout))]).result

    def write(self, block: Value, whole: Value) -> None:
        window = {attr.OP: str(aten.copy_.default), attr.WINDOW: self.window(whole.layout).text(with_sizes=True)}
        self.steps.storage[whole] = self.steps.apply(graph.UPDATE, [whole, block, False], whole.layout, window)

    def grouped(self, dense: Value, like: Value) -> Value:
        """As a batch of matrices, one for each head of `like`."""
        (_, heads, rows, columns), groups = dense.layout.sizes, like.layout.sizes[1]
        return view(dense, self.dense((self.batch * groups, expr.floordiv(heads, groups) * rows, columns)))

    def by_rows(self, block: Value, shared: Value, is_transposed: bool = False) -> Value:
        right = self.grouped(shared, shared)
        right = view(right, library.swapped(right.layout)) if is_transposed else right
        matmul = self.matmul(self.grouped(block, shared), right)
        return view(matmul, self.dense((*block.layout.sizes[:3], right.layout.sizes[2])))

    def matmul(self, left: Value, right: Value) -> Value:
        layout = self.dense((*left.layout.sizes[:2], right.layout.sizes[2]))
        self.steps.library_call(
            node := Node(graph.MATMUL, [left, right, None], [Value(layout)], source=self.node.source)
        )
        return node.result
