"""The policy for MLPs, where a budget cannot be met otherwise: forward and backward each run in chunks of rows."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.matmul import is_of_matrices
from fusecut.dialects.tuning import Tuning
from fusecut.pipelines.tiling.region import Region, Untileable, wider_than
from fusecut.pipelines.tiling.tiler import Tiler, even_bounds

# Chunks start at whole tiles of a matmul, where they are that large.
_TILE_ROWS = 256


def run(function: Graph, chunks: int, tuning: Tuning) -> None:
    with Builder(function) as builder:
        for matmul in widening(builder, tuning):
            with suppress(Untileable):
                if matmul.result in builder:
                    region = Region(builder, matmul, [0], wider_than(_terms(matmul))).close()
                    if isinstance(rows := region.live_length(), int):
                        size = -(-rows // chunks)
                        Tiler(region).run([*range(0, rows, size + (-size % _TILE_ROWS) * (size > _TILE_ROWS)), rows])
                    else:
                        Tiler(region).run(even_bounds(rows, chunks))


def widening(nodes: Iterable[Node], tuning: Tuning) -> list[Node]:
    """The matmuls that widen the widest input of their number of rows. The others are adapters."""
    found = [node for node in nodes if _widens(node, tuning)]
    most = dict(sorted((_rows(node.result), _terms(node)) for node in found))
    return [node for node in found if _terms(node) == most[_rows(node.result)]]


def wide_ops(nodes: Collection[Node], tuning: Tuning) -> set[Node]:
    """Those whose results have the rows of a widening matmul, and are wider than its input."""
    narrow = {_rows(node.result): _terms(node) for node in widening(nodes, tuning)}
    single = (node for node in nodes if len(node.results) == 1 and node.result.layout and not node.callees)
    return {
        node for node in single if _rows(node.result) in narrow and _is_wide(node.result, narrow[_rows(node.result)])
    }


def _widens(node: Node, tuning: Tuning) -> bool:
    if not is_of_matrices(node) or node.result.nbytes < tuning.min_chunked_activation_bytes:
        return False
    return _terms(node) < expr.example(node.result.layout.sizes[1]) <= tuning.max_mlp_widening * _terms(node)


def _is_wide(value: Value, narrow: int) -> bool:
    return value.layout.rank > 1 and expr.example(value.layout.sizes[-1]) > narrow


def _rows(value: Value) -> int:
    return expr.example(expr.product(value.layout.sizes[:-1]))


def _terms(matmul: Node) -> int:
    return expr.example(matmul.args[1].layout.sizes[0])
