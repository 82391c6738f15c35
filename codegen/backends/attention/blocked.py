"""Attention without tensor-core kernels: one block of queries at a time, with a loop kernel between library matmuls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusecut.codegen.kernel.kernel import Kernel, Variants
from fusecut.dialects.attention import dropout, ops
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.attention.scores import AXES, KEY, QUERY
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.ir.layout import Layout, dense_strides
from fusecut.dialects.loops.body import Body, Level, Store
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Fold, Term, apply, select
from fusecut.dialects.target import Target
from fusecut.dialects.tuning import Tuning

# The queries in the block at hand, and one more than the position of its first: a size symbol is never 0.
_SYMBOLS = COUNT, START = f"scount_{ops.TILE}", "sstart_1"
# The kernel's buffers after the op's own. Each has an element for each score of the block.
SCRATCH = "products", "of_weights", "is_kept", "weights", "gradient"


def block_queries(sizes: Sequence[Size], device: str, tuning: Tuning) -> Size:
    batch, heads, queries, keys = sizes
    tiles = expr.floordiv(tuning.block_scores[device != "cpu"], batch * heads * keys * ops.TILE)
    return expr.minimum(expr.maximum(tiles, 1) * ops.TILE, queries)


def workspace(problem: Problem, tuning: Tuning) -> int:
    sizes = [expr.example(size) for size in problem.sizes]
    squares = 2 if "output" in problem.named else 4
    return 4 * squares * sizes[0] * sizes[1] * expr.example(block_queries(sizes, problem.device, tuning)) * sizes[3]


class _Terms:
    def __init__(self, problem: Problem, draws: bool) -> None:
        self.draws = draws
        self.problem, self.sizes = problem, (*problem.sizes[:2], expr.symbol(COUNT), problem.sizes[3])
        self.axes = {axis: size for axis, size in zip(AXES, self.sizes) if size != 1}
        self.position = [expr.symbol(axis) if axis in self.axes else 0 for axis in AXES]
        self.query = expr.symbol(QUERY) + expr.symbol(START) - 1
        dtypes = (torch.bool if name == "is_kept" else torch.float32 for name in SCRATCH)
        self.buffers = (*problem.buffers, *(Layout.contiguous(self.sizes, dtype, problem.device) for dtype in dtypes))
        self.named = problem.named | {name: number for number, name in enumerate(SCRATCH, len(problem.buffers))}

    def access(self, name: str, index: Sequence[Size], *value: Term) -> Term:
        layout = self.buffers[self.named[name]]
        assert layout is not None
        address = Address(self.named[name], expr.dot(index, layout.strides))
        return terms.make("store" if value else "load", layout.dtype, value, address)

    def of_row(self, name: str, plane: int, *value: Term) -> Term:
        return self.access(name, [plane, *self.position[:2], self.query], *value)

    def in_block(self, term: Term, gradient: Term | None = None) -> Term:
        leaves = {"score": self.access("products", self.position), "gradient": gradient}

        def change(each: Term) -> Term:
            if each.op in leaves or not isinstance(each.data, Address):
                return leaves.get(each.op) or each
            offset = expr.substitute(each.data.offset, {QUERY: self.query}, self.axes)
            return terms.make(each.op, each.dtype, each.args, each.data._replace(offset=offset))

        return terms.rewrite([term], change)[term]

    def dropped(self, term: Term) -> Term:
        if not self.problem.dropout:
            return term
        is_kept = self.drawn() if self.draws else self.access("is_kept", self.position)
        return select(is_kept, term * dropout.scale(self.problem.dropout), 0)

    def drawn(self) -> Term:
        index = [*self.position[:2], self.query, self.position[3]]
        place = Address(None, expr.dot(index, dense_strides(self.problem.sizes)))
        key = self.access("seed", [0]), terms.const(0, torch.int64), terms.const(0, torch.int32)
        return (terms.make("philox", torch.int32, key, place) & 0xFFFF) >= dropout.threshold(self.problem.dropout)

    def forward(self) -> list[Store]:
        score = self.in_block(self.problem.score)
        peak = terms.make("reduce", score.dtype, (score,), Fold("max"))
        power = apply("exp", score - select(peak.eq(-math.inf), 0, peak))
        total = terms.make("reduce", score.dtype, (power,), Fold("add"))
        weight = power * (1 / (select(total.eq(0), 1, total) if self.problem.zero_empty else total))
        statistics = [self.of_row("statistics", *each) for each in enumerate((peak, apply("log2", total)))]
        return [
            Store(self.access("weights", self.position, self.dropped(weight))),
            *(Store(s, Level.ROW) for s in statistics),
        ]

    def backward(self) -> list[Store]:
        shifted = self.in_block(self.problem.score) - self.of_row("rows", ops.SHIFT)
        weight = apply("exp", shifted + self.of_row("rows", ops.LOG_SCALE) / ops.LOG2_E)
        stores = [self.access("weights", self.position, self.dropped(weight))] * ("value_gradient" in self.named)
        if self.problem.gradient:
            excess = self.dropped(self.access("of_weights", self.position)) - self.of_row("rows", ops.DELTA)
            stores += [self.in_block(store, weight * excess) for store in self.problem.stores]
            stores.append(self.access("gradient", self.position, self.in_block(self.problem.gradient, weight * excess)))
        return list(map(Store, stores))


def body(problem: Problem, target: Target, draws: bool = False) -> Body:
    """If it `draws`, it makes a mask for dropout itself, which is not the one that `dropout.kept` gives."""
    made = _Terms(problem, draws)
    whole = Body(made.axes, {}, (), made.buffers, problem.device, target)
    if "output" not in problem.named:
        return replace(whole, stores=tuple(made.backward()))
    kept = {axis: size for axis, size in made.axes.items() if axis != KEY}
    return replace(whole, kept=kept, reduced={KEY: made.sizes[3]}, stores=tuple(made.forward()))


class Blocked:
    def __init__(
        self, node: Node, problem: Problem, variants: Variants, fallback: Callable[[], Callable[..., Any]]
    ) -> None:
        self.problem, self.name, self.fallback = problem, variants.name, fallback
        self.symbols: Sequence[str] = sorted(node.symbols)
        self.arity, self.tuning = len(problem.buffers), variants.bodies[0].tuning
        symbols = (*self.symbols, *_SYMBOLS)
        self.kernel = Kernel(variants, self.arity + len(SCRATCH), symbols, node.source, lambda: lambda *args: None)

    @property
    def has_failed(self) -> bool:
        return self.kernel.has_failed

    def prepare(self) -> None:
        self.kernel.prepare()

    def __call__(self, *args: Any) -> None:
        problem = self.problem
        given = {name: args[number] for name, number in problem.named.items()}
        (batch, heads, queries, _), keys = given["query"].shape, given["key"].shape[2]
        shared: dict[str, torch.Tensor] = {
            name: ops.for_each_head(given[name], heads).contiguous() for name in ("key", "value") if name in given
        }
        sums: dict[str, torch.Tensor] = {
            name: shared["key"].new_zeros(batch * heads, keys, given[name].shape[3])
            for name in ("key_gradient", "value_gradient")
            if name in given
        }
        step = expr.example(block_queries((batch, heads, queries, keys), problem.device, self.tuning))
        for first in range(0, queries, step):
            block = slice(first, first + step)
            rows: dict[str, torch.Tensor] = {
                name: given[name][:, :, block].float() for name in ("query", "grad") if name in given
            }
            made = {"products": (products := rows["query"] @ shared["key"].mT)}
            if problem.gradient:
                made |= {"of_weights": rows["grad"] @ shared["value"].mT, "gradient": torch.empty_like(products)}
            if "output" in given or "value_gradient" in given:
                made["weights"] = torch.empty_like(products)
            if problem.dropout:
                made["is_kept"] = dropout.kept(given["seed"], problem.dropout, products.shape, first).contiguous()
            sizes = *args[self.arity :], products.shape[2], first + 1
            self.kernel(*args[: self.arity], *map(made.get, SCRATCH), *sizes)
            if self.has_failed:
                return self.fallback()(*args)
            for name, square, matrix in (("output", "weights", "value"), ("query_gradient", "gradient", "key")):
                if name in given:
                    given[name][:, :, block] = made[square] @ shared[matrix]
            for name, square, matrix in (("key_gradient", "gradient", "query"), ("value_gradient", "weights", "grad")):
                if name in given:
                    sums[name].baddbmm_(made[square].flatten(0, 1).mT, rows[matrix].flatten(0, 1))
            del made, products
        for name, total in sums.items():
            given[name].copy_(total.view(batch, given[name].shape[1], -1, *total.shape[1:]).sum(2))
        return None
