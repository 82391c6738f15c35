"""Warns when an optimizer trains a compiled model whose compiled code has never run."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
_hooks: list[Any] = []


class Watch:
    """It lasts until the first compiled call, or as long as what holds it."""

    def __init__(self, model: nn.Module) -> None:
        self.model: nn.Module | None = model
        _watches.add(self)
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_a_step))

    def stop(self) -> None:
        if self.model is not None:
            self.model = None
            if _hooks and all(watch.model is None for watch in _watches):
                _hooks.pop().remove()


def _before_a_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or all(watch.model is None for watch in _watches):
        return
    trained = {id(each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None}
    for watch in list(_watches):
        if watch.model is not None and not trained.isdisjoint(map(id, watch.model.parameters())):
            warnings.warn(
                f"a `{type(watch.model).__name__}` that was given to `fusecut.compile` is training, but its compiled "
                "code has never run. Write `model = fusecut.compile(model)`, and call or hand on that result",
                stacklevel=2,
            )
            watch.model = None
