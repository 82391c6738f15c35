"""Inputs that a collective has yet to fill, which PyTorch wraps in an `AsyncCollectiveTensor`.

From torch 2.13 on, AOTAutograd takes the wrapped tensor in their place. It lacks the wrapper's history, so whatever
came before the collective would silently get no gradient. Here they are unwrapped first, with that history.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusecut.frontend import record
from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.torch_api.dynamo import TracingContext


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


def _awaited(args: Sequence[Any], pending: Collection[int]) -> list[Any]:
    waited = list(args)
    with torch.enable_grad():  # the graph may switch it on
        for position in pending:
            # From torch 2.16 on, the same graph also serves a plain tensor.
            waited[position] = _Wait.apply(args[position]) if _is_pending(args[position]) else args[position]
    return waited


def unwrapped(inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """The inputs to compile for, and the positions of the pending ones. Those keep the symbolic sizes that they had."""
    pending = [position for position, each in enumerate(inputs) if _is_pending(each) and each.requires_grad]
    waited, context = _awaited(inputs, pending), TracingContext.try_get()
    for position in pending:
        if context and (symbolic := context.tensor_to_context.get(inputs[position].elem)):
            context.tensor_to_context[waited[position]] = symbolic
    return waited, pending


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    if compilation.written.intersection(pending := compilation.pending):
        record.uncompiled("it writes the result of an asynchronous collective, which has a gradient")
        return compilation.uncompiled
    return (lambda *args: compiled(*_awaited(args, pending))) if pending else compiled
