"""Divides one attention between launches and thread blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from fusecut.codegen.backends.attention import backward, forward
from fusecut.codegen.backends.attention.block import Block, Plan, width
from fusecut.codegen.backends.attention.formulas import Formulas
from fusecut.codegen.backends.loops.variants import GENERATORS
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.interface import Dispatch
from fusecut.codegen.kernel.variant import Variant, magnitudes
from fusecut.codegen.tiles.cores import PANEL_COLUMNS, TILE_ALIGNMENT, TensorCores, tile_bytes
from fusecut.codegen.tiles.mma import Mma
from fusecut.codegen.tiles.wgmma import Wgmma
from fusecut.dialects.attention.problem import Problem
from fusecut.dialects.dtypes import HALVES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.target import Processor
from fusecut.dialects.tuning import Tuning

CORES: dict[str, type[TensorCores]] = {"wgmma": Wgmma, "mma": Mma}
# The widest result of one instruction. It is also as many sums as a thread's registers hold beside a tile.
MAX_WIDTH = 256
# The elements that a thread copies at once.
PIECE = 8


def can_run(key_size: int, value_size: int, dtype: torch.dtype, processor: Processor) -> bool:
    """Whether there are kernels for heads of these sizes. Backward holds three tiles of each."""
    needed = 3 * (tile_bytes(key_size) + tile_bytes(value_size)) + 3 * TILE_ALIGNMENT
    sizes_fit = all(0 < size <= MAX_WIDTH and size % PIECE == 0 for size in (key_size, value_size))
    return processor.matrix_instruction in CORES and dtype in HALVES and sizes_fit and needed <= processor.shared_bytes


def plans(problem: Problem) -> list[Plan]:
    if "output" in problem.named:
        return [Plan(("query",), ("key", "value"), ("output",))]
    if "query_gradient" in problem.named:
        return [Plan(("query", "grad"), ("key", "value"), ("query_gradient",))]
    names = tuple(name for name in ("value_gradient", "key_gradient") if name in problem.named)
    fit_together = sum(width(problem, name) for name in names) <= MAX_WIDTH
    return [
        Plan(("key", "value") if "key_gradient" in results else ("key",), ("query", "grad"), results)
        for results in ([names] if fit_together else [(name,) for name in names])
    ]


def _tuned(plan: Plan, problem: Problem, formulas: Formulas) -> Plan:
    """A warpgroup waits for each `dot`, so a multiprocessor should hold as many as it can.

    Tuned on an H100 with benchmarks/attention.py. Two warpgroups in a block pay only where shared memory is the limit.
    """
    processor, size = formulas.body.processor, max(width(problem, name) for name in plan.streamed)
    if not CORES[processor.matrix_instruction].rivals_the_library:
        return plan
    is_light = len(formulas.body.terms) <= formulas.body.tuning.max_light_terms and not problem.stores
    if size <= PANEL_COLUMNS:
        resident = 3 if plan.rows_are_keys or problem.dropout else 4
        return replace(plan, resident=resident) if is_light and not (plan.rows_are_keys and problem.dropout) else plan
    pair = replace(plan, warpgroups=2, resident=2 if size <= 2 * PANEL_COLUMNS else 1)
    fills = expr.example(expr.product(pair.grid(problem).values())) >= 0.9 * pair.resident * processor.multiprocessors
    fits = pair.resident * pair.shared_bytes(problem) <= processor.shared_bytes
    return pair if "output" in plan.results and is_light and not problem.dropout and fills and fits else plan


def make_variant(name: str, problem: Problem, formulas: Formulas, values: Mapping[str, int]) -> Variant:
    processor, assumptions = formulas.body.processor, Assumptions(values)
    scores = formulas.body.rows
    wide = not all(assumptions.is_narrow(size) for size in magnitudes([formulas.body]) if size != scores)
    wide = wide or not all(assumptions.is_narrow(layout.extent) for layout in problem.buffers if layout)
    tuned = (_tuned(plan, problem, formulas) for plan in plans(problem))
    dispatches = tuple(_dispatch(name, problem, formulas, plan, wide) for plan in tuned)
    return Variant(dispatches, (), assumptions, (), GENERATORS[processor.generator])


def _dispatch(name: str, problem: Problem, formulas: Formulas, plan: Plan, wide: bool) -> Dispatch:
    dtype = problem.layout("query").dtype
    cores = CORES[formulas.body.processor.matrix_instruction](formulas.body, wide, dtype, plan.threads)
    is_forward = "output" in plan.results
    written = (*plan.results, "statistics") if is_forward else plan.results
    for each in (
        *plan.own,
        *plan.streamed,
        *(name for name in ("marks", "rows", "seed") if name in problem.named),
        *written,
    ):
        layout = problem.layout(each)
        length = cores.indices.subscript(layout.extent)
        cores.interface.bind(problem.named[each], stored_element(layout.dtype), length, each in written)
    blocks, emit = expr.product(plan.grid(problem).values()), forward.emit if is_forward else backward.emit
    cores.each_workgroup(blocks, lambda number: emit(Block(problem, plan, cores, number), formulas))
    dispatch = cores.interface.dispatch(name, blocks, plan.threads, cores.target, plan.resident)
    return replace(dispatch, shared_bytes=plan.shared_bytes(problem))


def is_light(size: Size, has_dropout: bool, cores: type[TensorCores], tuning: Tuning) -> bool:
    """Whether the kernels for heads of this size come close to the library's without a mask."""
    return cores.rivals_the_library and not has_dropout and expr.example(size) <= tuning.max_narrow_head
