"""Divides one attention between launches and thread blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import torch

from fusecut.codegen.backends.attention import backward, forward, pipeline
from fusecut.codegen.backends.attention.block import Block, Plan, width
from fusecut.codegen.backends.attention.formulas import Formulas
from fusecut.codegen.backends.attention.lockstep import Lockstep
from fusecut.codegen.backends.loops.variants import GENERATORS
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.cuda_threads import WARP
from fusecut.codegen.kernel.interface import Dispatch, Workspace
from fusecut.codegen.kernel.variant import Variant, magnitudes
from fusecut.codegen.tiles.cores import PANEL_COLUMNS, TILE, TILE_ALIGNMENT, TensorCores, tile_bytes
from fusecut.codegen.tiles.mma import Mma
from fusecut.codegen.tiles.tma import Tma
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


def _has_a_light_score(problem: Problem, formulas: Formulas) -> bool:
    return len(formulas.body.terms) <= formulas.body.tuning.max_light_terms and not problem.stores


def _tuned(plan: Plan, problem: Problem, formulas: Formulas) -> Plan:
    """A warpgroup waits for each `dot`, so a multiprocessor should hold as many as it can.

    Tuned on an H100 with benchmarks/attention.py. Two warpgroups in a block pay only where shared memory is the limit.
    """
    processor, size = formulas.body.processor, max(width(problem, name) for name in plan.streamed)
    if not CORES[processor.matrix_instruction].rivals_the_library:
        return plan
    is_light = _has_a_light_score(problem, formulas)
    if size <= PANEL_COLUMNS:
        resident = 3 if plan.rows_are_keys or problem.dropout else 4
        return replace(plan, resident=resident) if is_light and not (plan.rows_are_keys and problem.dropout) else plan
    pair = replace(plan, warpgroups=2, resident=2 if size <= 2 * PANEL_COLUMNS else 1)
    fills = expr.example(expr.product(pair.grid(problem).values())) >= 0.9 * pair.resident * processor.multiprocessors
    fits = pair.resident * pair.shared_bytes(problem) <= processor.shared_bytes
    return pair if "output" in plan.results and is_light and not problem.dropout and fills and fits else plan


def _pipelined(plan: Plan, problem: Problem, formulas: Formulas, assumptions: Assumptions) -> Plan | None:
    """With as many teams as the registers allow, and as many stages as fit beside their own rows.

    It gains 4 to 11% where heads are wide and a launch has one result. Elsewhere more warpgroups fit in lockstep.
    """
    processor, tuning = formulas.body.processor, formulas.body.tuning
    has_tma = (processor.matmul_pipeline, processor.matrix_instruction) == ("tma", "wgmma")
    is_wide = max(width(problem, name) for name in plan.streamed) > tuning.max_narrow_head
    if (
        not (has_tma and is_wide and len(plan.results) == 1 and _has_a_light_score(problem, formulas))
        or problem.dropout
    ):
        return None
    least_length = tuning.min_pipelined_length
    if not pipeline.can_load(problem, plan) or any(
        assumptions.most(n, least_length, floor=least_length // 2) < least_length for n in problem.sizes[2:]
    ):
        return None
    needed = width(problem, plan.results[0]) // 2 + len(plan.own) * TILE // 2 + tuning.spare_team_registers
    most = max((teams for teams, (registers, _) in pipeline.REGISTERS.items() if registers >= needed), default=2)
    streamed = sum(problem.layout(name).nbytes for name in plan.streamed)
    plan = replace(plan, resident=1, by_rows=streamed <= tuning.max_shared_attention_bytes)
    for teams, own_stages in product(range(most, 1, -1), (2, 1)):
        least = replace(plan, warpgroups=teams, own_stages=own_stages, stages=tuning.min_attention_stages)
        if (room := processor.shared_bytes - least.shared_bytes(problem)) >= 0:
            return replace(least, stages=least.stages + room // least.stage_bytes(problem))
    return None


def make_variant(name: str, problem: Problem, formulas: Formulas, values: Mapping[str, int]) -> Variant:
    processor, assumptions = formulas.body.processor, Assumptions(values)
    scores = formulas.body.rows
    wide = not all(assumptions.is_narrow(size) for size in magnitudes([formulas.body]) if size != scores)
    wide = wide or not all(assumptions.is_narrow(layout.extent) for layout in problem.buffers if layout)
    dispatches, workspaces = list[Dispatch](), tuple[Workspace, ...]()
    for plan in plans(problem):
        if pipelined := _pipelined(plan, problem, formulas, assumptions):
            dispatches += _pipelined_dispatches(name, problem, formulas, pipelined, wide)
            workspaces = (Workspace(pipeline.WORKSPACE_BYTES, torch.uint8),)
        else:
            dispatches.append(_dispatch(name, problem, formulas, _tuned(plan, problem, formulas), wide))
    return Variant(tuple(dispatches), workspaces, assumptions, (), GENERATORS[processor.generator])


def _bind(cores: TensorCores, problem: Problem, plan: Plan) -> None:
    written = (*plan.results, "statistics") if "output" in plan.results else plan.results
    others = (name for name in ("marks", "rows", "seed") if name in problem.named)
    for each in (*plan.own, *plan.streamed, *others, *written):
        layout = problem.layout(each)
        length = cores.indices.subscript(layout.extent)
        cores.interface.bind(problem.named[each], stored_element(layout.dtype), length, each in written)


def _emitter(plan: Plan, formulas: Formulas) -> Callable[[Block], None]:
    return partial(forward.emit if "output" in plan.results else backward.emit, formulas=formulas)


def _dispatch(name: str, problem: Problem, formulas: Formulas, plan: Plan, wide: bool) -> Dispatch:
    kind = CORES[formulas.body.processor.matrix_instruction]
    _bind(cores := kind(formulas.body, wide, problem.layout("query").dtype, plan.threads), problem, plan)
    blocks = expr.product(plan.grid(problem).values())
    cores.each_workgroup(blocks, lambda number: _emitter(plan, formulas)(Lockstep(problem, plan, cores, number)))
    dispatch = cores.interface.dispatch(name, blocks, plan.threads, cores.target, plan.resident)
    return replace(dispatch, shared_bytes=plan.shared_bytes(problem))


def _pipelined_dispatches(name: str, problem: Problem, formulas: Formulas, plan: Plan, wide: bool) -> list[Dispatch]:
    workspace, size = len(problem.buffers), pipeline.WORKSPACE_BYTES
    first, cores = (Tma(formulas.body, wide, problem.layout("query").dtype, n) for n in (WARP, plan.threads))
    for each in (first, cores):
        _bind(each, problem, plan)
        each.interface.bind(workspace, "i8", each.indices.subscript(size), written=True)
    pipeline.prepare(problem, plan, first, workspace)
    blocks = expr.minimum(expr.product(plan.grid(problem).values()), formulas.body.processor.multiprocessors)
    run = pipeline.Pipeline(problem, plan, cores, workspace, blocks).run
    cores.each_workgroup(blocks, lambda number: run(cores.word(number), _emitter(plan, formulas)))
    before = first.interface.dispatch("fusecut_attention_maps", 1, WARP, first.target)
    dispatch = cores.interface.dispatch(name, blocks, plan.threads, cores.target, plan.resident)
    return [
        replace(before, shared_bytes=TILE_ALIGNMENT + size),
        replace(dispatch, shared_bytes=plan.shared_bytes(problem)),
    ]


def is_light(size: Size, cores: type[TensorCores], tuning: Tuning) -> bool:
    """Whether the kernels for heads of this size are as fast as the library's without a mask."""
    return cores.rivals_the_library and expr.example(size) <= tuning.max_narrow_head
