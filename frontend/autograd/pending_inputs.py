"""Inputs that a collective has yet to fill, which PyTorch wraps in an `AsyncCollectiveTensor`.

From torch 2.13 on, AOTAutograd takes the wrapped tensor in their place. It lacks the wrapper's history, so whatever
came before the collective would silently get no gradient. Here they are unwrapped first, with that history.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext

from fusecut.frontend import record


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> Tensor | None:
        return tangent


def _is_pending(value: Any) -> bool:
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return collectives is not None and isinstance(value, collectives.AsyncCollectiveTensor)


def positions(inputs: Sequence[Any]) -> list[int]:
    return [position for position, each in enumerate(inputs) if _is_pending(each) and each.requires_grad]


def _awaited(args: Sequence[Any], pending: Collection[int]) -> list[Any]:
    waited = list(args)
    with torch.enable_grad():  # the graph may switch it on
        for position in pending:
            # From torch 2.16 on, the same graph also serves a plain tensor.
            waited[position] = _Wait.apply(args[position]) if _is_pending(args[position]) else args[position]
    return waited


def examples(inputs: Sequence[Any], pending: Collection[int]) -> list[Any]:
    """The inputs to compile for. Those that are unwrapped keep the symbolic sizes that Dynamo gave them."""
    waited, context = _awaited(inputs, pending), TracingContext.try_get()
    for position in pending:
        if context and (symbolic := context.tensor_to_context.get(inputs[position].elem)):
            context.tensor_to_context[waited[position]] = symbolic
    return waited


def awaiting(
    compiled: Callable[..., Any], uncompiled: Callable[..., Any], pending: Collection[int], written: Collection[int]
) -> Callable[..., Any]:
    if any(position in written for position in pending):
        record.uncompiled("it writes the result of an asynchronous collective, which has a gradient")
        return uncompiled
    return (lambda *args: compiled(*_awaited(args, pending))) if pending else compiled
