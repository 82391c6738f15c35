"""Adjusts the autograd node that each compiled call leaves behind its results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusecut.frontend.autograd.batched import is_batched
from fusecut.frontend.autograd.flattened import Flattened
from fusecut.frontend.rewrites.tracing_limits import warn_once
from fusecut.frontend.torch_api.tensors import get_sequence_nr, tree_leaves

_NEEDS_OPTION = "double backward through compiled code needs `fusecut.compile(..., double_backward=True)`"


def watching_results(
    compiled: Callable[..., Any],
    inputs: Sequence[Any],
    omits_tangents: bool,
    used_inside: Sequence[int],
    flattened: Flattened | None,
) -> Callable[..., Any]:
    """Has autograd pass None, not zeros, for a result that gets no gradient, and warns of hooks that will miss some.

    `used_inside` are the positions of the results that the graph itself computes with.
    """
    may_have_history = [
        position
        for position, each in enumerate(inputs)
        if getattr(each, "requires_grad", False) and not isinstance(each, torch.nn.Parameter)
    ]

    def run(*args: Any) -> Any:
        history = _history_of([args[position] for position in may_have_history if not args[position].is_leaf])
        first = get_sequence_nr()
        results = compiled(*args)
        if (node := _node_behind(results, first) or _node_behind(args, first)) is not None:
            node.history = history
            if not hasattr(node._forward_cls, "usual_backward"):
                _replace_backward(node._forward_cls, flattened if omits_tangents else None)
            if omits_tangents:
                node.set_materialize_grads(False)
                if flattened:
                    flattened.note_results(node, results)
            if used_inside:
                node.register_prehook(partial(_warn_of_hooks, [weakref.ref(results[n]) for n in used_inside]))
        return results

    return run


def _node_behind(tensors: Iterable[Any], first: int) -> Any:
    """The call's own node. A result that is a view, and an input that was written, have other new nodes before it."""
    for tensor in tensors:
        stack = [getattr(tensor, "grad_fn", None)]
        while stack:
            if (node := stack.pop()) is None or not first <= node._sequence_nr() < get_sequence_nr():
                continue
            if hasattr(getattr(node, "_forward_cls", None), "metadata"):
                return node
            stack += [following for following, _ in node.next_functions]
    return None


@torch.compiler.disable  # backward may be called from compiled code
def _warn_of_hooks(results: Sequence[weakref.ref[Tensor]], gradients: Any) -> None:
    for result in (result for reference in results if (result := reference()) is not None):
        if result.retains_grad or not all(map(_is_pytorchs, (result._backward_hooks or {}).values())):
            warn_once(
                "a result of compiled code has a hook or `retain_grad`, and is also used inside that code. It gets "
                "only the gradient from its uses outside"
            )


def _is_pytorchs(hook: Any) -> bool:
    """FSDP's hooks only want to know that backward has come."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.")


def _replace_backward(function: Any, flattened: Flattened | None) -> None:
    """It refuses a second derivative. PyTorch's error does not name our option, and often does not come."""
    function.usual_backward = function.backward
    usual = partial(flattened.outside, function.backward) if flattened else function.backward

    @torch.compiler.disable
    def backward(ctx: Any, *tangents: Any) -> Any:
        if not torch.is_grad_enabled():
            return usual(ctx, *tangents)
        given = [each for each in tree_leaves(tangents) if isinstance(each, Tensor)]  # newer releases pass one list
        if any(map(is_batched, given)):  # they would not keep the node that raises later
            raise RuntimeError(_NEEDS_OPTION)
        leaves = [node.variable for node, _ in ctx.next_functions if hasattr(node, "variable")]
        return _Final.apply(usual(ctx, *tangents), *getattr(ctx, "history", ()), *leaves, *given)

    function.backward = staticmethod(backward)


def _history_of(tensors: Sequence[Tensor]) -> tuple:
    """Stands for them as a cause of the gradients, and does not keep their elements alive.

    Autograd runs only the nodes on a way to what it is asked for, and takes the gradient for zero if there is none.
    """
    return _Final.apply([torch.empty(0, device="cpu")], *tensors) if tensors else ()


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor | None], *causes: Tensor) -> tuple:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError(_NEEDS_OPTION)
