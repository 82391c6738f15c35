"""`double_backward=True`: a backward under `create_graph=True` is a compiled function of inputs and tangents.

That function runs forward again, from the generators' earlier states, and then backward. It is compiled with the same
option, so its own gradients can be differentiated too. Any other backward is the usual one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import sdpa_kernel

from fusecut.frontend import record
from fusecut.frontend.autograd.batched import is_batched
from fusecut.frontend.dispatch.compilation import FIRST_ORDER, Compilation
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.graphs import control_flow
from fusecut.frontend.graphs.dynamo_graph import copy_of, example, state_of, with_bodies
from fusecut.frontend.graphs.joint_graph import outputs_of
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.rewrites.context import Context
from fusecut.frontend.rewrites.pipeline import rewritten
from fusecut.frontend.torch_api.patches import HOPS, with_own_code
from fusecut.frontend.torch_api.tensors import cur_sdpa_kernel_backends, will_engine_execute_node
from fusecut.pipelines.dump import Dump
from fusecut.runtime.rng import generator_of
from fusecut.runtime.torch_api import keeps_graph

Function = Callable[..., Any]


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    if not compilation.options.double_backward or not compilation.has_backward:
        return compiled
    try:
        _check(compilation.gm, compilation.written)
    except Uncompilable as refusal:
        record.uncompiled(str(refusal))
        return compilation.uncompiled
    plain = replace(compilation.options, without=FIRST_ORDER)
    control_flow.inline_regions(gm := copy_of(compilation.gm))
    gm = rewritten(gm, Context(plain, compilation.context.inputs, compilation.target, has_variants=False), Dump(None))
    compile_ = partial(torch.compile, backend=compilation.backend, fullgraph=True)
    return Differentiable(compiled, gm, compilation.written, compilation.drawing, compile_)


def _check(gm: fx.GraphModule, written: Collection[int]) -> None:
    """Raises Uncompilable where a new autograd node around the call would lose what eager's history has."""
    inputs = list(map(example, gm.graph.find_nodes(op="placeholder")))
    results = [each for each in map(example, outputs_of(gm)) if isinstance(each, Tensor)]
    if any(getattr(inputs[position], "requires_grad", False) for position in written if position < len(inputs)):
        raise Uncompilable("with `double_backward`, it writes an input that requires a gradient")
    if state_of(gm):
        raise Uncompilable("with `double_backward`, it holds parameters that are not among its inputs")
    storages = [*set(map(storage_of, inputs)), *map(storage_of, results)]
    if any(each.requires_grad and storages.count(storage_of(each)) > 1 for each in results):
        raise Uncompilable("with `double_backward`, a result shares memory with an input or with another result")


def refuse_custom_functions(gm: fx.GraphModule) -> None:
    if any(each.graph.find_nodes(op="call_function", target=HOPS.autograd_function_apply) for each in with_bodies(gm)):
        raise RuntimeError(
            "fusecut cannot differentiate twice through a custom `autograd.Function`, since Dynamo records its "
            "backward without gradients. Call it in a function marked with `torch.compiler.disable`"
        )


class Differentiable:
    """`first_order` is compiled `gm`, and `compile_` compiles a function as that was. `drawing` are the devices whose
    generators it uses."""

    def __init__(
        self,
        first_order: Function,
        gm: fx.GraphModule,
        written: Collection[int],
        drawing: Collection[torch.device],
        compile_: Callable[[Function], Function],
    ) -> None:
        self.first_order, self.gm, self.written = first_order, gm, tuple(written)
        self.drawing, self.compile = drawing, compile_
        autocasts = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _DEVICES]
        self.modes = autocasts, cur_sdpa_kernel_backends(with_priority=True)
        self.compiled: dict[tuple, Function] = {}

    def __call__(self, *args: Any) -> Any:
        return _Node.apply(self, *args)

    def eager_gradients(self, used: tuple[int, ...], wanted: tuple[int, ...]) -> Function:
        """It takes the inputs and the tangents of the `used` results, and gives the `wanted` inputs' gradients."""
        refuse_custom_functions(self.gm)
        return _gradients_function(self.gm, self.modes, self.written, used, wanted)

    def gradients(self, used: tuple[int, ...], wanted: tuple[int, ...]) -> Function:
        """The same, compiled."""
        if (used, wanted) not in self.compiled:
            function = torch.compiler.allow_in_graph(self.eager_gradients(used, wanted))
            self.compiled[used, wanted] = self.compile(with_own_code(lambda *args: function(*args)))
        return self.compiled[used, wanted]


_DEVICES = ("cpu", "cuda")


def _gradients_function(
    gm: fx.GraphModule, modes: tuple, written: Sequence[int], used: Sequence[int], wanted: Sequence[int]
) -> Function:
    def gradients(*args: Any) -> tuple[Tensor | None, ...]:
        inputs, tangents = list(args[: -len(used)]), args[-len(used) :]
        for position in written:
            inputs[position] = inputs[position].clone()
        for position in wanted:  # one tensor may be given twice, or be made from another input
            inputs[position] = inputs[position].view_as(inputs[position])
        with _entered(modes[0]), sdpa_kernel(modes[1], set_priority=True):
            results = fx.Interpreter(gm).run(*inputs)
        roots, ends = [results[number] for number in used], [inputs[position] for position in wanted]
        found = torch.autograd.grad(roots, ends, tangents, create_graph=True, allow_unused=True)
        return tuple(None if each is None else each.clone() for each in found)  # none may be a tangent itself

    return gradients


@contextmanager
def _entered(autocasts: Sequence[tuple]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype, is_enabled in autocasts:
            if is_enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, is_enabled))
        yield


@contextmanager
def _drawing_from(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    now = {generator: generator.get_state() for generator in states}
    for generator, state in states.items():
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state in now.items():
            generator.set_state(state)


def _is_wanted(node: Any) -> bool:
    """Whether this backward needs the gradient that goes to `node`."""
    try:
        return node is not None and will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf that `autograd.grad` is asked for
        return True


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Differentiable, *args: Any) -> tuple:
        ctx.call, ctx.states = call, {each: each.get_state() for each in map(generator_of, call.drawing)}
        ctx.positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        # Eager's backward need not read data or a buffer, so the caller may change them before it.
        changing = [at for at in ctx.positions if not (args[at].requires_grad or isinstance(args[at], nn.Parameter))]
        copies = {at: args[at].clone() for at in {*changing, *call.written} & {*ctx.positions}}
        ctx.save_for_backward(*(copies.get(at, args[at]) for at in ctx.positions))
        ctx.set_materialize_grads(False)
        with torch.enable_grad():
            ctx.leaves = {at: args[at].detach().requires_grad_() for at in ctx.positions if args[at].requires_grad}
            results = call.first_order(*(ctx.leaves.get(at, arg) for at, arg in enumerate(args)))
        has_history = [getattr(each, "requires_grad", False) for each in results]
        ctx.edges = {number: get_gradient_edge(each) for number, each in enumerate(results) if has_history[number]}
        results = tuple(each.detach() if isinstance(each, Tensor) else each for each in results)
        ctx.mark_non_differentiable(*(x for n, x in enumerate(results) if isinstance(x, Tensor) and not has_history[n]))
        return results

    @staticmethod
    @torch.compiler.disable  # backward may be called from compiled code
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple:
        if ctx.edges is None:
            _ = ctx.saved_tensors  # raises PyTorch's error for a second backward
        used = tuple(number for number in ctx.edges if tangents[number] is not None)
        wanted = tuple(ctx.leaves)  # the usual backward gives them all anyway
        if torch.is_grad_enabled():
            wanted = tuple(at for at, (node, _) in zip(ctx.positions, ctx.next_functions) if _is_wanted(node))
        given, found = [tangents[number] for number in used], ()
        if used and wanted and torch.is_grad_enabled():
            saved = dict(zip(ctx.positions, ctx.saved_tensors))
            # Dynamo cannot take batched tangents.
            gradients = (ctx.call.eager_gradients if any(map(is_batched, given)) else ctx.call.gradients)(used, wanted)
            with _drawing_from(ctx.states):
                found = gradients(*(saved.get(*each) for each in enumerate(ctx.others)), *given)
        elif used and wanted:
            roots, ends = [ctx.edges[number] for number in used], [ctx.leaves[at] for at in wanted]
            keeps = keeps_graph()
            found = torch.autograd.grad(roots, ends, given, retain_graph=keeps, allow_unused=True)
            if not keeps:
                ctx.leaves = ctx.edges = None
        return None, *map(dict(zip(wanted, found)).get, range(len(ctx.others)))
