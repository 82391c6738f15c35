"""The compiled forms of one graph from Dynamo, and what the checks around its calls need to know of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from fusecut.dialects.ir.graph import Module
from fusecut.dialects.mlir.context import collecting_rarely
from fusecut.dialects.target import Target, for_gpu
from fusecut.frontend import progress, record
from fusecut.frontend.autograd.session import Session
from fusecut.frontend.dispatch.late import Compiled, LateCompiler
from fusecut.frontend.dispatch.replanning import Replanning
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.dynamo_graph import copy_of, example
from fusecut.frontend.layers.calls import LAYERS
from fusecut.frontend.rewrites.attention.reading import MaskReading, Patterns
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.pipeline import OPTIONAL, rewritten
from fusecut.frontend.torch_api.dynamo import TracingContext
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options

# These have derivatives of their own, which cannot be differentiated.
FIRST_ORDER = (*OPTIONAL, "tie-gradients", "rng-paths", LAYERS)


class Compilation:
    """`backend` compiles a further graph with the same options."""

    def __init__(
        self, gm: GraphModule, inputs: Sequence[Any], pending: list[int], options: Options, backend: Callable[..., Any]
    ) -> None:
        self.gm, self.options, self.backend = gm, options, backend
        self.target, self.dump = target_of(gm), Dump.from_environment()
        # That of the first form. Its inputs go once the checks are made, or they would keep a model alive.
        self.context = Context(options, inputs, self.target, has_variants=TracingContext.try_get() is not None)
        # The positions of the inputs that arrive from a collective, and of those that the graph may write.
        self.pending = pending
        self.written: set[int] = set()
        self.has_backward = False
        self.drawing: set[torch.device] = set()
        if control_flow.has_control_flow(gm):
            control_flow.inline_regions(gm := copy_of(gm))
        # Dynamo's graph, run in eager mode.
        self.uncompiled = lambda *args: gm.forward(*args)

    def variant(self, context: Context, dump: Dump) -> Compiled:
        with collecting_rarely(), progress.shown():
            progress.stage("rewriting")
            gm = rewritten(self.gm, context, dump)
        budget, late = self.options.memory_budget, None
        if budget is not None and context.has_variants:
            late = LateCompiler(self.gm, self.uncompiled, context.inputs)
        try:
            compiled, module = self.planned(gm, dump, {}, context.inputs)
        except BudgetError as error:
            compiled, module = partial(_refuse, error.budget, error.smallest), None
        if late is None or budget is None or compiled is self.uncompiled:
            return compiled
        if not module and not late.symbols:
            return compiled
        first = (compiled, module) if module else None
        return Replanning(late, budget, context.tuning, first, lambda *given: self.planned(gm, dump.branch(), *given))

    @collecting_rarely()
    @progress.shown()
    def planned(
        self, gm: GraphModule, dump: Dump, sizes: Mapping[Any, int], inputs: Sequence[Any], saves_least: bool = False
    ) -> tuple[Compiled, Module | None]:
        """Raises BudgetError."""
        lean = replace(self.options, saves_least=True, memory_budget=None, cuda_graphs=False)
        session = Session(gm, inputs, lean if saves_least else self.options, self.target, dump, sizes)
        try:
            compiled = session.compile(self.gm)
        except Uncompilable as refusal:
            record.uncompiled(str(refusal))
            return self.uncompiled, None
        except BudgetError:
            # A call with other sizes may get a plan, and by then the guards around it are made.
            self.written |= session.written
            self.has_backward |= session.is_joint
            self.drawing |= set(_devices(gm))
            raise
        finally:
            session.example_inputs = ()  # before torch 2.13, AOTAutograd keeps the session for as long as the graph
        self.written |= session.written
        self.has_backward |= session.is_joint
        if not (executable := session.executable):
            return compiled, None
        if self.options.double_backward:
            self.drawing |= executable.drawing_devices()
        return compiled, executable.compiled.module

    def late_variant(self, masks: MaskReading, patterns: Patterns, inputs: Sequence[Any]) -> Compiled:
        return self.variant(
            Context(self.options, inputs, self.target, masks=masks, patterns=patterns), self.dump.branch()
        )


def _devices(gm: GraphModule) -> Iterator[torch.device]:
    return (value.device for value in map(example, gm.graph.nodes) if isinstance(value, torch.Tensor))


def target_of(gm: GraphModule) -> Target:
    return for_gpu(next((device for device in _devices(gm) if device.type == "cuda"), None))


def _refuse(budget: int, smallest: int, *args: Any) -> NoReturn:
    """Dynamo wraps whatever a backend raises, so an error that callers catch waits for the call."""
    raise BudgetError(budget, smallest)
