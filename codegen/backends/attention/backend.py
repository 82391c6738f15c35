"""The backend for `fusecut.attention`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fusecut.codegen.backends.attention import blocked, marks, schedule
from fusecut.codegen.backends.attention.formulas import Formulas
from fusecut.codegen.backends.base import Backend, Launchable
from fusecut.codegen.backends.loops.backend import LoopVariants
from fusecut.codegen.kernel.kernel import AligningKernel, Kernel, Variants, shared_variants
from fusecut.codegen.kernel.variant import Variant
from fusecut.dialects.attention import ops
from fusecut.dialects.attention.either import Call
from fusecut.dialects.attention.problem import Problem, describe, structure
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.graph import Graph, Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops.body import Body, Store
from fusecut.dialects.scalar import terms
from fusecut.dialects.target import Target

_NAMES = {"output": "forward", "key_gradient": "backward_keys", "value_gradient": "backward_keys"}

_problems: WeakKeyDictionary[Graph, Problem] = WeakKeyDictionary()


def _problem(body: Graph | None) -> Problem:
    assert body is not None
    return _problems.get(body) or _problems.setdefault(body, describe(body))


def _name(problem: Problem) -> str:
    return "fusecut_attention_" + next((_NAMES[name] for name in _NAMES if name in problem.named), "backward_queries")


def _zeros(problem: Problem, buffer: int, target: Target) -> Body:
    layout = problem.buffers[buffer]
    assert layout is not None
    store = terms.make("store", layout.dtype, (terms.const(0, layout.dtype),), terms.Address(buffer, expr.symbol("a0")))
    return Body({"a0": layout.numel}, {}, (Store(store),), problem.buffers, problem.device, target)


class AttentionBackend(Backend):
    def can_run(self, node: Node, target: Target) -> bool:
        return node.target == graph.ATTENTION

    def busy_seconds(self, node: Node, target: Target) -> float:
        """Each step is one matmul."""
        problem = _problem(node.body)
        if node.body is None or "peaks" in problem.named:
            return 0
        work = 2.0 * math.prod(map(expr.example, (*problem.sizes, problem.layout("query").sizes[3])))
        return (
            sum(op.target in ops.STEPS for op in node.body.nodes) * work / target.processor(problem.device).matrix_rate
        )

    def attention_seconds(self, call: Call, like: Layout, target: Target) -> float:
        tuning, cores = target.tuning, schedule.CORES[target.processor(like.device).matrix_instruction]
        gains = call.is_trained and call.keys_seen <= tuning.max_gaining_keys
        light = tuning.light_training_slowdown if gains else tuning.light_attention_slowdown
        slowdown = light if schedule.is_light(call.sizes[4], cores, tuning) else tuning.heavy_attention_slowdown
        return call.plain_seconds(like, target) * (tuning.dense_bias_slowdown if call.masking == "bias" else slowdown)

    def workspace(self, node: Node, target: Target) -> int:
        problem = _problem(node.body)
        return 0 if problem.named.keys() & {"marks", "peaks"} else blocked.workspace(problem, target.tuning)

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Launchable:
        body = node.body
        assert body is not None
        key, problem = (structure(body), target), _problem(body)
        if "peaks" in problem.named:
            loops = {f"fusecut_attention_{name}": loop for name, loop in marks.bodies(problem, target).items()}
            variants = (shared_variants.get((*key, n), partial(LoopVariants, n, [loop])) for n, loop in loops.items())
            return _InTurn([Kernel.of(node, each, fallback) for each in variants])
        if "marks" in problem.named:
            tiled = AligningKernel.of(node, shared_variants.get(key, lambda: _TiledVariants(problem, target)), fallback)
            if not problem.summed:
                return tiled
            zeros = partial(
                LoopVariants, "fusecut_attention_zeros", [_zeros(problem, x, target) for x in problem.summed]
            )
            return _InTurn([Kernel.of(node, shared_variants.get((*key, "zeros"), zeros), fallback), tiled])
        loop = shared_variants.get(
            key, lambda: LoopVariants(f"{_name(problem)}_block", [blocked.body(problem, target)])
        )
        return blocked.Blocked(node, problem, loop, fallback)


class _TiledVariants(Variants):
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.formulas = problem, Formulas(problem, target)
        super().__init__(_name(problem), [self.formulas.body])

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        return schedule.make_variant(self.name, self.problem, self.formulas, values)


class _InTurn:
    """Kernels that take the same arguments."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.kernels, self.name, self.symbols = kernels, kernels[-1].name, kernels[-1].symbols

    @property
    def has_failed(self) -> bool:
        return any(kernel.has_failed for kernel in self.kernels)

    def prepare(self) -> None:
        for kernel in self.kernels:
            kernel.prepare()

    def __call__(self, *args: Any) -> None:
        for kernel in self.kernels:
            kernel(*args)
            if kernel.has_failed:  # its stand-in has made every result
                return
