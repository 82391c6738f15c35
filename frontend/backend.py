"""The `torch.compile` backend: from one graph that Dynamo captured to a callable."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch._guards import TracingContext
from torch.fx import GraphModule

from fusecut.codegen.iree import compiler
from fusecut.dialects.ir.graph import Module
from fusecut.dialects.target import Target, for_gpu
from fusecut.frontend import dynamo_fixes, guards, progress, record, torch_compat
from fusecut.frontend.autograd import double_backward, inner_gradients, pending_inputs
from fusecut.frontend.autograd.forward_mode import guarded_against_tangents
from fusecut.frontend.autograd.frozen_views import kept_frozen
from fusecut.frontend.autograd.late import LateCompiler
from fusecut.frontend.autograd.replanning import Replanning
from fusecut.frontend.autograd.session import Session
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.labelled import skipping
from fusecut.frontend.labelled.skipping import SKIP_ROWS
from fusecut.frontend.layers.calls import LAYERS
from fusecut.frontend.rewrites import control_flow, tracing_limits
from fusecut.frontend.rewrites.attention.masks import size_symbols
from fusecut.frontend.rewrites.attention.reading import MaskReading, Patterns
from fusecut.frontend.rewrites.attention.variants import Variants
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.dynamo_graph import copy_of, example, with_bodies
from fusecut.frontend.rewrites.overlap import guarded_against_overlap
from fusecut.frontend.rewrites.pipeline import OPTIONAL, rewritten
from fusecut.pipelines.budget import BudgetError
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options, with_mode

# A language model traces to about 100 ops a layer. Compiling takes some milliseconds an op, and memory to match.
MAX_GRAPH_OPS = 100_000
# These have derivatives of their own, which cannot be differentiated.
_FIRST_ORDER = (*OPTIONAL, "tie-gradients", "rng-paths", LAYERS)

dynamo_fixes.install()


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    return compile_graph(gm, example_inputs, Options.of(**with_mode(mode, options)))


@compiler.stopping_on_ctrl_c()
def compile_graph(gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    torch_compat.warn_if_untested()
    guards.guard_tensors_in_dicts()
    guards.guard_module_hooks()
    guards.defer_to_older_graphs_in_checkpoints()
    _check_size(gm)
    dynamo_fixes.restore_data_assignments(gm)
    tracing_limits.warn_of_writes_in_checkpoints(gm)
    if inner_gradients.calls(gm):
        inner_gradients.check(gm)
        control_flow.inline_regions(gm := copy_of(gm))
        compiled = _compile_whole(gm, example_inputs, replace(options, without=(*options.without, *_FIRST_ORDER)))
        return inner_gradients.guarded(compiled, lambda *args: gm.forward(*args), gm)
    # A budget, and a second derivative, are of one graph.
    may_split = options.memory_budget is None and not options.double_backward
    may_split = may_split and SKIP_ROWS not in options.without
    if may_split and (parts := skipping.split(gm, example_inputs, target_of(gm).tuning)):
        # A CUDA graph of the head would keep a pool for its logits, for each number of rows.
        of_head = partial(
            compile_graph, options=replace(options, cuda_graphs=False, without=(*options.without, SKIP_ROWS))
        )
        return parts.joined(_compile_whole(parts.body, example_inputs, options), torch.compile(backend=of_head))
    return _compile_whole(gm, example_inputs, options)


def _compile_whole(gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    compilation, pending = _Compilation(gm, options), pending_inputs.positions(example_inputs)
    example_inputs = pending_inputs.examples(example_inputs, pending)
    context = Context(options, example_inputs, compilation.target, has_variants=TracingContext.try_get() is not None)
    with torch_compat.without_saved_tensor_hooks():
        compiled = compilation.variant(context, compilation.dump)
        if (masks := context.masks) and masks.can_change and compiled is not compilation.uncompiled:
            late = LateCompiler(gm, compilation.uncompiled, example_inputs)
            compiled = Variants(late, masks, {context.patterns: compiled}, partial(compilation.late_variant, masks))
    if options.double_backward and compilation.has_backward:
        compiled = compilation.differentiable(compiled, example_inputs)
    compiled = guarded_against_tangents(kept_frozen(compiled, gm), compilation.uncompiled)
    # Around those, as the rewrites' proofs, and the masks that are read before a call, assume inputs that lie apart.
    compiled = guarded_against_overlap(compiled, compilation.uncompiled, example_inputs, compilation.written)
    return pending_inputs.awaiting(compiled, compilation.uncompiled, pending, compilation.written)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Compiling makes millions of objects that live on. Python would spend a third of the time looking them over."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and 200_000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class _Compilation:
    def __init__(self, gm: GraphModule, options: Options) -> None:
        self.gm, self.options, self.target, self.dump = gm, options, target_of(gm), Dump.from_environment()
        self.written: set[int] = set()
        self.has_backward = False
        self.drawing: set[torch.device] = set()
        if control_flow.has_control_flow(gm):
            control_flow.inline_regions(gm := copy_of(gm))
        # Dynamo's graph, run in eager mode.
        self.uncompiled = lambda *args: gm.forward(*args)

    def variant(self, context: Context, dump: Dump) -> Callable[..., Any]:
        with _collecting_rarely(), progress.shown():
            progress.stage("rewriting")
            gm = rewritten(self.gm, context, dump)
        budget, late = self.options.memory_budget, None
        if budget is not None and context.has_variants and size_symbols(self.gm.graph):
            late = LateCompiler(self.gm, self.uncompiled, context.inputs)
        try:
            compiled, module = self.planned(gm, dump, {}, context.inputs)
        except BudgetError as error:
            compiled, module = partial(_refuse, error.budget, error.smallest), None
        if late is None or budget is None or compiled is self.uncompiled:
            return compiled
        first = (compiled, module) if module else None
        return Replanning(late, budget, first, lambda *given: self.planned(gm, dump.branch(), *given))

    @_collecting_rarely()
    @progress.shown()
    def planned(
        self, gm: GraphModule, dump: Dump, sizes: Mapping[Any, int], inputs: Sequence[Any]
    ) -> tuple[Callable[..., Any], Module | None]:
        """Raises BudgetError."""
        session = Session(gm, inputs, self.options, self.target, dump, sizes)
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

    def differentiable(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            double_backward.check(self.gm, self.written)
        except Uncompilable as refusal:
            record.uncompiled(str(refusal))
            return self.uncompiled
        plain = replace(self.options, without=_FIRST_ORDER)
        control_flow.inline_regions(gm := copy_of(self.gm))
        gm = rewritten(gm, Context(plain, inputs, self.target, has_variants=False), Dump(None))
        compile_ = partial(torch.compile, backend=partial(compile_graph, options=self.options), fullgraph=True)
        return double_backward.Differentiable(compiled, gm, self.written, self.drawing, compile_)

    def late_variant(self, masks: MaskReading, patterns: Patterns, inputs: Sequence[Any]) -> Callable[..., Any]:
        return self.variant(
            Context(self.options, inputs, self.target, masks=masks, patterns=patterns), self.dump.branch()
        )


def _devices(gm: GraphModule) -> Iterator[torch.device]:
    return (value.device for value in map(example, gm.graph.nodes) if isinstance(value, torch.Tensor))


def target_of(gm: GraphModule) -> Target:
    return for_gpu(next((device for device in _devices(gm) if device.type == "cuda"), None))


def _check_size(gm: GraphModule) -> None:
    count = sum(len(module.graph.nodes) for module in with_bodies(gm))
    if count > MAX_GRAPH_OPS:
        raise ValueError(
            f"this graph has {count:,} ops, and fusecut compiles at most {MAX_GRAPH_OPS:,}. "
            "Python loops are unrolled: compile the body of a long loop rather than the loop."
        )


def _refuse(budget: int, smallest: int, *args: Any) -> NoReturn:
    """Dynamo wraps whatever a backend raises, so an error that callers catch waits for the call."""
    raise BudgetError(budget, smallest)
