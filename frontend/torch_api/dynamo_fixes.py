"""Keeps Dynamo from capturing another program than the one that eager runs, which no backend could tell afterwards.

These patches last, since Dynamo runs before it calls the backend. They change nothing for any other backend.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedObjectVariable, higher_order_ops
from torch._dynamo.variables.misc import AutogradFunctionVariable

from fusecut.frontend import record

_UNDER_A_TRANSFORM = "it calls a custom `autograd.Function` under a `torch.func` transform"
# A field of Dynamo's log, in the versions that trace `requires_grad_`.
_BREAKS_AT_LEAVES = "graph_break_on_requires_grad_"


def is_tracing_for_us() -> bool:
    compiler = innermost_backend(InstructionTranslator.current_tx().output.compiler_fn)
    compiler = getattr(compiler, "compiler_fn", compiler)
    return str(getattr(getattr(compiler, "func", compiler), "__module__", "")).startswith("fusecut.")


def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if is_tracing_for_us() else original(*args, **kwargs)

    setattr(owner, name, patched)


def restart(translator: Any, reason: str) -> None:
    translator.speculation_log.clear()  # the next trace takes another way
    raise exc.RestartAnalysis(restart_reason=reason)


def _check_new_leaves(compile_: Callable[..., Any], output: Any, gm: fx.GraphModule, *args: Any) -> Any:
    """Dynamo traces `requires_grad_` on another name for an argument, which would never get its `.grad`."""
    arguments = {id(node.meta.get("example_value")) for node in gm.graph.find_nodes(op="placeholder")}
    for node in gm.graph.find_nodes(op="call_method", target="requires_grad_"):
        (marked, *_), log = node.all_input_nodes, output.root_tx.speculation_log
        if id(marked.meta.get("example_value")) in arguments and getattr(log, _BREAKS_AT_LEAVES, None) is False:
            setattr(log, _BREAKS_AT_LEAVES, True)
            restart(output.root_tx, "an argument becomes a leaf")
    return compile_(output, gm, *args)


def _trace_each_call_of_a_region(is_eligible: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Dynamo's test for reuse misses what inner regions read, and what the graph has assigned. A user's own is kept."""
    return bool(kwargs.get("has_reuse_hash_fn")) and is_eligible(*args, **kwargs)


def _spelled_out(gm: fx.GraphModule) -> list[str]:
    numbers = {node: number for number, node in enumerate(gm.graph.nodes)}
    return [repr(fx.map_arg((node.args, node.kwargs), lambda operand: {numbers[operand]})) for node in numbers]


def _compare_regions(
    are_same: Callable[..., bool], name: str, a: fx.GraphModule, b: fx.GraphModule, *rest: Any
) -> bool:
    """Dynamo takes `dim=(0,)` for `dim=(0, 1)`, `min=1` for `max=1`, and 2 for 2.0."""
    return _spelled_out(a) == _spelled_out(b) and are_same(name, a, b, *rest)


def _apply_custom_function(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under a transform Dynamo may drop its backward, `jvp` or rule for `vmap`, and has no second derivative."""
    if torch._C._are_functorch_transforms_active():
        record.uncompiled(_UNDER_A_TRANSFORM)
        exc.unimplemented(
            gb_type="autograd.Function under a torch.func transform",
            context="",
            explanation=f"fusecut leaves the transform to eager, because {_UNDER_A_TRANSFORM}",
            hints=["Mark the class with `torch.compiler.allow_in_graph`, if it depends only on its arguments"],
        )
    return apply(*args, **kwargs)


def _check_side_effect(check: Callable[..., bool], effects: Any, item: Any) -> bool:
    """transformers and its kernels keep a context variable in an object while they are traced. Each call resets it."""
    held = getattr(getattr(item, "value", None), "__dict__", {}) if isinstance(item, UserDefinedObjectVariable) else {}
    return isinstance(held.get("context_var"), ContextVar) or check(effects, item)


@cache
def install() -> None:
    patch(higher_order_ops, "are_same_graph_modules", _compare_regions)
    patch(OutputGraph, "call_user_compiler", _check_new_leaves)
    patch(SideEffects, "check_allowed_side_effect", _check_side_effect)
    patch(AutogradFunctionVariable, "call_apply", _apply_custom_function)
    if regions := sys.modules.get("torch._dynamo.variables.invoke_subgraph"):  # torch 2.11 reuses none
        patch(regions, "is_reuse_eligible", _trace_each_call_of_a_region)
