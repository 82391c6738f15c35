"""Adjusts the autograd node that each compiled call leaves behind its results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusecut.frontend.autograd.batched import is_batched
from fusecut.frontend.rewrites.tracing_limits import warn_once

_NEEDS_OPTION = "double backward through compiled code needs `fusecut.compile(..., double_backward=True)`"


def watching_results(
    compiled: Callable[..., Any], omits_tangents: bool, used_inside: Sequence[int]
) -> Callable[..., Any]:
    """Has autograd pass None, not zeros, for a result that gets no gradient, and warns of hooks that will miss some.

    `used_inside` are the positions of the results that the graph itself computes with.
    """

    def run(*args: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        results = compiled(*args)
        if (node := _node_behind(results, first) or _node_behind(args, first)) is not None:
            if not hasattr(node._forward_cls, "usual_backward"):
                _refuse_double_backward(node._forward_cls)
            if omits_tangents:
                node.set_materialize_grads(False)
            if used_inside:
                node.register_prehook(partial(_warn_of_hooks, [weakref.ref(results[n]) for n in used_inside]))
        return results

    return run


def _node_behind(tensors: Iterable[Any], first: int) -> Any:
    """The call's own node. A result that is a view, and an input that was written, have other new nodes before it."""
    for tensor in tensors:
        stack = [getattr(tensor, "grad_fn", None)]
        while stack:
            if (node := stack.pop()) is None or not first <= node._sequence_nr() < torch.autograd._get_sequence_nr():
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


def _refuse_double_backward(function: Any) -> None:
    """PyTorch's error does not name our option, and torch 2.11 gives none unless a saved tensor has a history."""
    function.usual_backward = usual = function.backward

    @torch.compiler.disable
    def backward(ctx: Any, *tangents: Any) -> Any:
        # Newer releases pass one list. Batched gradients would not keep the node that raises later.
        if torch.is_grad_enabled() and any(map(is_batched, tree_leaves(tangents))):
            raise RuntimeError(_NEEDS_OPTION)
        gradients = usual(ctx, *tangents)
        return _Final.apply(torch.empty(0, requires_grad=True), *gradients) if torch.is_grad_enabled() else gradients

    function.backward = staticmethod(backward)


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *gradients: Tensor | None) -> tuple:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise RuntimeError(_NEEDS_OPTION)
