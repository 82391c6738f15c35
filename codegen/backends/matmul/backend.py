"""The backend for groups with a matmul as their root."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.loops.backend import name_of
from fusecut.codegen.backends.loops.splitting import split
from fusecut.codegen.backends.loops.variants import GENERATORS
from fusecut.codegen.backends.matmul import epilogue, sums
from fusecut.codegen.backends.matmul.pipeline import Pipeline
from fusecut.codegen.backends.matmul.problem import Misaligned, describe
from fusecut.codegen.backends.matmul.schedule import CLUSTER, Schedule, candidates
from fusecut.codegen.kernel.arithmetic import stored_element
from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.interface import Dispatch, Workspace
from fusecut.codegen.kernel.kernel import AligningKernel, Kernel, Variants, shared_variants
from fusecut.codegen.kernel.variant import Variant, magnitudes
from fusecut.codegen.tiles.tma import MAP_BYTES
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.loops import lowering
from fusecut.dialects.loops.body import Body, Store
from fusecut.dialects.loops.elements import Unfusable
from fusecut.dialects.memo import Memo
from fusecut.dialects.scalar import terms
from fusecut.dialects.target import Target

PIPELINES = {"tma": Pipeline}

_schedules: Memo[list[Schedule] | Unfusable] = Memo(4096)


def schedules_for(group: Node, target: Target) -> list[Schedule] | Unfusable:
    """The fastest by the cost model first, or why there is none."""
    body = group.body
    assert body is not None

    def choose() -> list[Schedule] | Unfusable:
        try:
            found = sorted(candidates(describe(body, target)), key=Schedule.seconds)
        except Unfusable as refusal:
            return refusal.with_traceback(None)
        return found or Unfusable("no tile fits the columns that its epilogue pairs")

    return _schedules.get((lowering.structure(body), target), choose)


class MatmulBackend(Backend):
    def roots(self, target: Target, device: str) -> Sequence[Any]:
        return graph.MATMULS if target.processor(device).matmul_pipeline else []

    def obstacle(self, group: Node, target: Target) -> str | None:
        found = schedules_for(group, target) if group.root and group.root.target in graph.MATMULS else None
        return str(found) if isinstance(found, Misaligned) else None

    def can_run(self, node: Node, target: Target) -> bool:
        if node.target != graph.GROUP or not (root := node.root):
            return False
        is_ours = root.target in self.roots(target, root.result.layout.device)
        return is_ours and isinstance(schedules_for(node, target), list)

    def seconds(self, node: Node, target: Target) -> float:
        return self._schedule(node, target).seconds()

    def workspace(self, node: Node, target: Target) -> int:
        schedule = self._schedule(node, target)
        return 4 * schedule.shares * expr.example(schedule.problem.elements) * schedule.needs_workspace

    def generate(self, node: Node, target: Target, fallback: Callable[[], Callable[..., Any]]) -> Kernel:
        schedule = self._schedule(node, target)
        variants = shared_variants.get((schedule,), lambda: MatmulVariants(name_of(node, "fusecut_matmul"), schedule))
        return AligningKernel.of(node, variants, fallback)

    def choices(self, node: Node, target: Target) -> list[dict[str, Any]]:
        found = schedules_for(node, target)
        assert isinstance(found, list)
        close = (each for each in found if each.seconds() <= found[0].seconds() * (1 + target.tuning.max_timed_loss))
        return [{attr.SCHEDULE: (each.columns, each.shares)} for each in close]

    def _schedule(self, node: Node, target: Target) -> Schedule:
        found = schedules_for(node, target)
        assert isinstance(found, list)
        return next((each for each in found if (each.columns, each.shares) == node.attrs.get(attr.SCHEDULE)), found[0])


class MatmulVariants(Variants):
    def __init__(self, name: str, schedule: Schedule) -> None:
        super().__init__(name, [schedule.problem.body])
        self.schedule = schedule

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        """A loop kernel adds the shares of a split sum, or the partial results of reductions, in a fixed order."""
        schedule, (whole,), assumptions = self.schedule, self.bodies, Assumptions(values)
        generator, problem = GENERATORS[whole.processor.generator], schedule.problem
        size = CLUSTER * schedule.clusters * 2 * len(problem.pairs) * MAP_BYTES
        body = replace(whole, buffers=(*whole.buffers, Layout.contiguous([size], torch.uint8, whole.device)))
        if schedule.needs_workspace:
            rest = [sums.adding_shares(body, schedule)]
        else:
            body, *rest = split(body, epilogue.shares(schedule)) if body.reductions else [body]
        stages = generator.schedule(rest, assumptions) if rest else []
        wide = not all(
            map(assumptions.is_narrow, magnitudes([*problem.bodies, *rest, *filter(None, [problem.gather])]))
        )
        folds = (stage.emit(f"{self.name}_finish", generator.primitives(stage.bodies, {}, wide)) for stage in stages)
        buffers = (stages[0].bodies[0] if stages else body).buffers[len(whole.buffers) :]
        workspaces = tuple(Workspace(layout.numel, layout.dtype) for layout in buffers if layout)
        return Variant((self._dispatch(body, len(whole.buffers), wide), *folds), workspaces, assumptions, (), generator)

    def _dispatch(self, body: Body, maps: int, wide: bool) -> Dispatch:
        schedule, problem = self.schedule, self.schedule.problem
        kind, ends = PIPELINES[body.processor.matmul_pipeline], sums.Sums if schedule.writes_sums else epilogue.Epilogue
        ends = epilogue.Stretches if problem.stretches else ends
        body = replace(body, stores=()) if schedule.needs_workspace else body
        stores = [store for each in (body, *(x.body for x in problem.stretches.values())) for store in each.stores]
        if problem.gather:
            stores.append(Store(terms.make("use", problem.dtype, (problem.gather.stores[0].value,))))
        cores = kind.cores_type(replace(body, stores=tuple(stores)), wide, problem.dtype, kind.threads)
        for buffer in (*(each.buffer for each in problem.operands), problem.ends, maps):
            if buffer is not None and (layout := body.buffers[buffer]):
                length = cores.indices.subscript(layout.extent)
                cores.interface.bind(buffer, stored_element(layout.dtype), length, written=buffer == maps)
        if schedule.needs_workspace:
            cores.interface.bind(
                maps + 1, "f32", cores.indices.subscript(schedule.shares * problem.elements), written=True
            )
        pipeline, blocks = kind(cores, schedule, maps), CLUSTER * schedule.clusters
        at_a_tile = partial(ends, cores, schedule, body, pipeline.staging, pipeline.team)
        cores.each_workgroup(blocks, lambda block: pipeline.run(cores.word(block), at_a_tile))
        dispatch = cores.interface.dispatch(self.name, blocks, kind.threads, cores.target, 1, CLUSTER)
        return replace(dispatch, shared_bytes=schedule.shared_bytes)
