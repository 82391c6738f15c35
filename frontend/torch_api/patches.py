"""The releases of PyTorch that fusecut is tested with, and every patch that it makes to PyTorch.

Most last for one `with` block. One that finds nothing to replace raises, so a change in PyTorch is noticed.
"""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable, DeletedVariable
from torch._functorch._aot_autograd import graph_compile
from torch._higher_order_ops.utils import redirect_to_mode
from torch._higher_order_ops.while_loop import while_loop_stack_output_op
from torch.nn.attention.flex_attention import _vmap_for_bhqkv
from torch.utils import checkpoint

NEWEST_TESTED = (2, 16)
HOPS = torch.ops.higher_order
STACKING_LOOP = while_loop_stack_output_op
_WRAPPER_BUILDERS = ("_aot_stage2c_make_autograd_function", "_aot_stage2c_make_inference_function")


def release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


@cache
def warn_if_untested() -> None:
    if release() > NEWEST_TESTED:
        warnings.warn(
            f"fusecut is tested with PyTorch up to {'.'.join(map(str, NEWEST_TESTED))}, and this is "
            f"{torch.__version__}. Check your model with fusecut.verify.",
            stacklevel=1,
        )


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


def marked_as_compiling() -> AbstractContextManager[None]:
    """FX's mark of a trace is global, and other threads' compiled calls raise unless `is_compiling()` holds too.

    From 2.13 on, PyTorch sees to that itself.
    """
    return _replaced(torch.compiler, "_is_compiling_flag", True) if release() < (2, 13) else nullcontext()


def keeping_unused_random_ops() -> AbstractContextManager[None]:
    """FX otherwise removes them, and the random ops after one would get other numbers in backward."""
    return torch._inductor.config.patch(fallback_random=True)


def backward_without_autocast() -> AbstractContextManager[None]:
    """Eager runs backward outside autocast. AOTAutograd would trace it under forward's, even a float32 block's."""
    return torch._functorch.config.patch(backward_pass_autocast="off")


def with_contiguous_tangents() -> AbstractContextManager[None]:
    return torch._functorch.config.patch(guess_tangent_strides_as_outputs=False)


def without_saved_tensor_hooks() -> AbstractContextManager[None]:
    """Keeps the user's hooks, such as an eager checkpoint's, from seeing the tensors that compiling makes."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


@cache
def allow_ignored_logging_functions() -> None:
    """Torch 2.11 logs a traceback after each compilation if that setting holds a function, which JSON cannot."""
    if release() < (2, 13):
        logger = logging.getLogger("torch._dynamo.metrics_context")
        logger.addFilter(lambda record: not record.exc_info or "JSON serializable" not in str(record.exc_info[1]))


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a new function a copy of its code object, on which Dynamo keeps its cache and counts compilations."""
    function.__code__ = function.__code__.replace()
    return function


@contextmanager
def tracing_control_flow() -> Iterator[None]:
    """Lets AOTAutograd hand over regions unsplit, and trace branches and loops inside checkpoints."""
    with ExitStack() as stack:
        stack.enter_context(_replaced(graph_compile, "run_joint_graph_passes_on_hops", lambda joint, *_, **__: joint))
        find_schema = _once_per_region(HOPS.invoke_subgraph.gen_schema)
        stack.enter_context(_replaced(HOPS.invoke_subgraph, "gen_schema", find_schema))
        # PyTorch traces a checkpoint under two modes that it has introduced to regions, but not to branches and loops.
        for op in (HOPS.cond, HOPS.while_loop, STACKING_LOOP):
            for mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
                if mode not in op.python_key_table:
                    redirect_to_mode(op, mode)
                    stack.callback(op.python_key_table.pop, mode)
        yield


def _once_per_region(find_schema: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch traces a region at every call to see what it writes, which is half of the time for 24 calls."""
    schemas: dict[tuple, Any] = {}

    def schema(region: Any, identifier: str, *operands: Any) -> Any:
        key = identifier, *map(type, operands)
        if key not in schemas:
            schemas[key] = find_schema(region, identifier, *operands)
        return schemas[key]

    return schema


def wrapper_builder(name: str) -> Callable[..., Any]:
    return getattr(graph_compile, name)


@contextmanager
def watching_wrapper_builders(note: Callable[[str, dict[str, Any]], None]) -> Iterator[None]:
    """Tells `note` the name and the arguments of the function with which AOTAutograd builds its run-time wrappers."""

    def watched(name: str, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(name, inspect.signature(build).bind(*args, **kwargs).arguments)
        return build(*args, **kwargs)

    with ExitStack() as stack:
        for name in _WRAPPER_BUILDERS:
            stack.enter_context(_replaced(graph_compile, name, partial(watched, name, wrapper_builder(name))))
        yield


def for_each_score(
    mod: Callable[..., Any], scores: Sequence[Any], index: Sequence[Any], captured: Sequence[Any]
) -> Any:
    """Applies a `score_mod`, or with no `scores` a `mask_mod`, as eager's `flex_attention` does."""
    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(mod, (0,) * len(scores), (None,) * len(captured))(*scores, *index, *captured)


def attribute_names(thing: Any) -> list[str]:
    """For traced code. Before torch 2.13, Dynamo cannot list the `__dict__` of an object that the trace has made."""
    if _LISTS_ATTRIBUTES or not torch.compiler.is_compiling():
        return list(getattr(thing, "__dict__", ()))
    names: list[str] = []
    comptime(_fill_in_names)
    return names


def _fill_in_names(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    thing, names = (translator.symbolic_locals[name].realize() for name in ("thing", "names"))
    assigned = translator.output.side_effects.store_attr_mutations.get(thing, {})
    found = {**getattr(thing.value, "__dict__", {}), **assigned}
    names.items += [ConstantVariable.create(name) for name in found if not isinstance(found[name], DeletedVariable)]


_LISTS_ATTRIBUTES = release() >= (2, 13)
