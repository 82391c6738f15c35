"""What liveness needs to know of an attention, generated or the library's: whose rows each tensor has, and its mask."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from fusecut.dialects import facts
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.problem import describe, marks_sizes
from fusecut.dialects.builder import Builder
from fusecut.dialects.facts import library
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout

aten = torch.ops.aten
# The dimensions that count a matrix's rows.
ROW_DIMS = (0, 2)


@dataclass(frozen=True, eq=False)
class Scores:
    """A function that gives what the softmax takes, whatever queries and keys are, and its operands."""

    body: Graph
    operands: list[Value]


@dataclass
class Attention:
    node: Node
    query: Value
    key: Value
    # Further operands with a row for each query or key, and results.
    of_queries: list[Value] = field(default_factory=list)
    of_keys: list[Value] = field(default_factory=list)
    for_queries: list[Value] = field(default_factory=list)
    for_keys: list[Value] = field(default_factory=list)
    # What forward leaves of each query for backward, or what backward takes of that.
    statistics: Value | None = None
    # The gradient of forward's result, if it is backward.
    tangent: Value | None = None

    @staticmethod
    def of(node: Node) -> Attention | None:
        if node.target in facts.ATTENTIONS and node.arg("query").layout.rank == 4:
            return _of_library(node)
        return _of_generated(node) if node.target == graph.ATTENTION else None

    def _plane(self, number: int) -> Value | None:
        maker = self.statistics and self.statistics.node
        return maker.args[0][number] if maker and maker.target == aten.cat.default else None

    @property
    def mean_tangent(self) -> Value | None:
        """The plane of a generated backward's `rows` that depends on tangents, as [1, batch, heads, queries]."""
        return self._plane(ops.DELTA)

    @property
    def peaks(self) -> Value | None:
        """What backward shifts the scores by."""
        return self._plane(ops.SHIFT) if self.node.body else self.statistics

    def scores(self) -> Scores:
        return _generated_scores(self.node) if self.node.body else _library_scores(self)


def _of_library(node: Node) -> Attention:
    found = Attention(node, node.arg("query"), node.arg("key"), of_keys=[node.arg("value")])
    if not library.about(node.target).is_gradient:
        return replace(found, for_queries=node.results[:1], statistics=node.results[1])
    for_queries, for_keys = ([each for each in part if each.layout] for part in (node.results[:1], node.results[1:3]))
    found = replace(found, of_queries=[node.arg("out")], for_queries=for_queries, for_keys=for_keys)
    return replace(found, statistics=node.arg("logsumexp"), tangent=node.args[0])


def _of_generated(node: Node) -> Attention | None:
    assert node.body is not None
    named = {name: (*node.args, *node.results)[number] for name, number in describe(node.body).named.items()}
    if "query" not in named:
        return None

    def some(*names: str) -> list[Value]:
        return [named[name] for name in names if name in named]

    results = some("output", "query_gradient"), some("key_gradient", "value_gradient")
    statistics = named.get("rows") or named["statistics"]
    return Attention(node, named["query"], named["key"], [], some("value"), *results, statistics, named.get("grad"))


def _unknown(sizes: tuple, device: str) -> Node:
    scores = Value(Layout.contiguous(sizes, torch.float32, device))
    return Node(ops.UNKNOWN_SCORES, [list(sizes), torch.device(device)], [scores])


def _generated_scores(node: Node) -> Scores:
    assert node.body is not None
    scores = next(op.arg("scores") for op in node.body.nodes if op.target in ops.STEPS and op.arg("scores"))
    needed = graph.producers([scores.node], through=lambda op: op.target != ops.SCORES)
    product = next(op.result for op in node.body.nodes if op.target == ops.SCORES)
    unknown = _unknown(product.layout.sizes, product.layout.device)
    read = {each for op in needed if op is not product.node for each in op.operands}
    kept = {arg: operand for arg, operand in zip(node.body.args, node.args) if arg in read}
    mapping = {product: unknown.result} | {arg: arg.twin() for arg in kept}
    copies = [op.copy(mapping) for op in node.body.nodes if op in needed and op is not product.node]
    return Scores(Graph([mapping[arg] for arg in kept], [unknown, *copies], [mapping[scores]]), list(kept.values()))


def _library_scores(attention: Attention) -> Scores:
    """With as many queries as keys, the libraries agree on what is causal."""
    node, query = attention.node, attention.query.layout
    bias, length = node.arg("attn_bias") or node.arg("attn_mask"), attention.key.layout.sizes[2]
    nodes = [_unknown((*query.sizes[:3], length), query.device)]
    args, like = [bias.twin()] if bias else [], nodes[0].result.layout

    def add(target: object, operands: list, layout: Layout) -> Value:
        nodes.append(Node(target, operands, [Value(layout)]))
        return nodes[-1].result

    scores = add(aten.add.Tensor, [nodes[0].result, args[0], 1], like) if bias else nodes[0].result
    if node.arg("is_causal") and length == query.sizes[2]:
        line = Layout.contiguous([length], torch.int64, query.device)
        keys = add(aten.arange.default, [length, torch.int64, None, torch.device(query.device), None], line)
        queries = add(graph.VIEW, [keys], replace(line, sizes=(length, 1), strides=(1, 1)))
        is_later = add(aten.gt.Tensor, [keys, queries], Layout.contiguous([length] * 2, torch.bool, query.device))
        scores = add(aten.masked_fill.Scalar, [scores, is_later, -torch.inf], like)
    return Scores(Graph(args, nodes, [scores]), [bias] if bias else [])


def with_seen(scores: Scores) -> Graph:
    """The body of an op that takes their operands and a flag for each query, and flags the keys that those see."""
    body = scores.body.copy()
    batch, _, queries, keys = (layout := body.outputs[0].layout).sizes
    given, seen = (Value(Layout.contiguous([batch, length], torch.bool, layout.device)) for length in (queries, keys))
    step = Node(ops.SEEN, [body.outputs[0], given, []], [seen, Value(Layout.contiguous([], torch.float32, "cpu"))])
    body = Graph([*body.args, given], [*body.nodes, step], list(step.results))
    peaks = marks_sizes(describe(body).mask, layout.sizes)[1]
    with Builder(body) as builder:
        builder.rewrite(step, [*step.args[:2], peaks])
    step.results[1].layout = Layout.contiguous(peaks, torch.float32, layout.device)
    return body
