"""Runs a backward on its live rows, in the calls in which that pays. Each half is compiled when it is first needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from fusecut.codegen.host.program import Program
from fusecut.dialects import matmul
from fusecut.dialects.ir import attributes as attr, expr, graph, refusals
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Module, Node
from fusecut.dialects.target import Target
from fusecut.pipelines.analysis import peak_memory
from fusecut.pipelines.tiling.live.live import COUNT, LIVE_ROWS, SKIP
from fusecut.runtime import live_rows, torch_api, trace


def _matmuls(function: Graph) -> list[Node]:
    ops = (op for node in function.nodes for op in (node.body.nodes if node.body else [node]))
    return [op for op in ops if op.target == graph.MATMUL]


def _seconds(operations: Size, sizes: Mapping[str, int], like: Node, target: Target) -> float:
    """For matmuls like this one, with the kernels between them."""
    layout, known = like.args[0].layout, expr.example_values(expr.symbols(operations)) | dict(sizes)
    rate = matmul.matrix_rate(target, layout.device, layout.dtype.itemsize)
    return expr.evaluate(operations, known) / rate * target.tuning.step_to_matmuls


def may_pay(module: Module) -> bool:
    """For a module that has been cut, at any sizes."""
    matmuls = _matmuls(module.functions["backward"]) if "backward" in module.functions else []
    seconds = sum(_seconds(matmul.operations(node), {}, node, module.target) for node in matmuls)
    return any(node.symbols for node in matmuls) or (bool(matmuls) and seconds >= module.tuning.min_skipped_seconds)


def described(dense: Graph, counter: Graph) -> str:
    """For `explain`."""
    skippable = sum(map(expr.example, expr.parse_list(counter.attrs[attr.SKIPPABLE])))
    share = min(skippable / max(sum(expr.example(matmul.operations(node)) for node in _matmuls(dense)), 1), 1)
    ends = (f". {each.reason} ({each.source})" for each in refusals.of(counter) if each.rewrite == LIVE_ROWS)
    return f"backward can skip them in {share:.0%} of its matmuls' work{''.join(ends)}"


class Skipping:
    """`compile_` gives the program for one half. A call that finds too few dead rows makes the next looks rarer."""

    def __init__(self, module: Module, dense: Program, compile_: Callable[[str], Program], budget: int | None) -> None:
        self.module, self.dense, self.half, self.budget = module, dense, cache(compile_), budget
        self.tuning, self.calls_to_wait, self.misses = module.tuning, 0, 0
        halves = module.functions["forward"], dense.graph
        self.work: list[Size] = [sum(map(matmul.operations, _matmuls(each))) for each in halves]
        # None once it is known that nothing can be skipped.
        self.largest = max(_matmuls(dense.graph), key=lambda node: expr.example(matmul.operations(node)), default=None)
        queued = sum(not node.is_view for each in halves for node in each.nodes)
        self.host_seconds = queued * self.tuning.host_seconds_per_op if dense.uses_a_gpu else 0.0
        self.symbols = {arg.attrs[attr.SIZE]: n for n, arg in enumerate(dense.graph.args) if attr.SIZE in arg.attrs}

    def __call__(self, args: list[Any]) -> list[Any] | None:
        """The gradients, or None if it has left `args` to the whole backward."""
        if not self.largest or (self.dense.uses_a_gpu and torch_api.is_capturing()):
            return None
        if self.calls_to_wait:
            self.calls_to_wait -= 1
            return None
        sizes = {name: args[position] for name, position in self.symbols.items()}
        seconds = partial(_seconds, sizes=sizes, like=self.largest, target=self.module.target)
        forward, backward = map(seconds, self.work)
        if not self._pays(backward * self.tuning.max_dead_share, forward + backward):
            return None
        if not self.half(COUNT).graph.outputs:
            self.largest = None
            return None
        given, gain = self._count(args, seconds) if self._fits(COUNT, args) else ([], -math.inf)
        if not self._pays(gain, forward + backward) or not self._fits(SKIP, args, given):
            self.calls_to_wait = min(2**self.misses - 1, self.tuning.max_calls_uncounted)
            self.misses += self.calls_to_wait < self.tuning.max_calls_uncounted
            return None
        self.misses = 0
        trace.note(LIVE_ROWS)
        args += given
        del given
        return self.half(SKIP).run(args)

    def _count(self, args: list[Any], seconds: Callable[[Size], float]) -> tuple[list[Any], float]:
        """The further arguments of `skip`, and the time that it would save. It needs one live row at least."""
        counter, multiple = self.half(COUNT), self.tuning.live_row_multiple
        skippable, results = expr.parse_list(counter.graph.attrs[attr.SKIPPABLE]), counter.run(list(args))
        carried, sets = results[: -len(skippable)], results[-len(skippable) :]
        counts, tables = live_rows.tables(sets, multiple)
        dead = (1 - math.ceil(count / multiple) * multiple / sets[0].numel() for count in counts)
        gain = sum(seconds(work) * share for work, share in zip(skippable, dead))
        return [*carried, *tables], gain if counts[0] else -math.inf

    def _pays(self, gain: float, step: float) -> bool:
        """The wait for the counts rules out a CUDA graph, so the host must be able to keep up without one."""
        gain = min(gain, step - self.host_seconds)
        return gain >= max(self.tuning.min_skipped_seconds, self.tuning.min_skipped_share * step)

    def _fits(self, name: str, args: Sequence[Any], given: Sequence[Any] = ()) -> bool:
        """Whether a half keeps to the budget. While the rows are counted, no saved value is freed."""
        if self.budget is None:
            return True
        function = self.half(name).graph
        sizes = {x.attrs[attr.SIZE]: value for x, value in zip(function.args, (*args, *given)) if attr.SIZE in x.attrs}
        found = peak_memory.footprint(self.module.with_functions(self.module.functions | {"backward": function}), sizes)
        steps = [step for step in found.timeline if step.function == "backward"]
        if name == COUNT:
            return found.saved + max(step.held + step.gradients for step in steps) <= self.budget
        extra = sum(each.nbytes for each in given if isinstance(each, Tensor))
        return extra + max(step.held for step in steps) <= self.budget
