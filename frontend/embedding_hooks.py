"""Makes the hook traceable that transformers and peft put on frozen embeddings when checkpoints are turned on.

It makes their result a new leaf, so that a reentrant checkpoint has an input that needs a gradient. No graph can hold
that, and the break would cut the model off from its loss.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_NAMES = ("make_inputs_require_grads", "make_inputs_require_grad")


class _Anchored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


class _RequireGradient:
    """In a graph, the result needs a gradient for the sake of a leaf of its own, which never gets one."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.anchor = torch.empty(1, device=device, requires_grad=True)

    def __call__(self, module: nn.Module, args: Any, result: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            return result.requires_grad_(True)
        return result if result.requires_grad or not torch.is_grad_enabled() else _Anchored.apply(result, self.anchor)


def tidy(embedding: nn.Embedding, model: nn.Module) -> None:
    """One hook stays of those that each step of TRL's DPO adds. Beside a user's own, it stays as it is."""
    if not (hooks := embedding._forward_hooks):
        return
    keys = [key for key, x in hooks.items() if isinstance(x, _RequireGradient) or getattr(x, "__name__", "") in _NAMES]
    for key in keys[1:]:
        del hooks[key]
    if not keys:
        return
    hook, device = hooks[keys[0]], embedding.weight.device
    if isinstance(hook, _RequireGradient) and hook.anchor.device == device:
        return
    if len(hooks) == 1 and any(getattr(each, "gradient_checkpointing", False) for each in model.modules()):
        hooks[keys[0]] = _RequireGradient(device)
