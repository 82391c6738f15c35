"""Counts the ops that a compiled call still runs in eager mode."""

from __future__ import annotations

import traceback
from collections import Counter
from typing import Any

import torch

from fusecut.dialects.ir.graph import Source
from fusecut.frontend.torch_api.tensors import TorchDispatchMode, tree_leaves
from fusecut.runtime.torch_api import is_in_backward

_NOT_THE_USERS = ("torch", "fusecut", "contextlib", "functools")


class EagerOps(TorchDispatchMode):
    """Compiled graphs must run with this mode off. Backward's ops are not counted."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Source | None] = Counter()
        self.bytes: Counter[Source | None] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        if tensors and not getattr(op, "is_view", False) and not is_in_backward():
            self.counts[source := _users_line()] += 1
            self.bytes[source] += sum(x.numel() * x.itemsize for x in tensors if not x.is_nested)
        return result


def _users_line() -> Source | None:
    """The innermost line outside PyTorch, or else the innermost one of `torch.nn` or `torch.optim`."""
    found = None
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("fusecut.frontend.trial", "fusecut.frontend.loss_only")):
            break
        if module.partition(".")[0] not in _NOT_THE_USERS:
            return Source(frame.f_code.co_filename, line)
        if found is None and module.startswith(("torch.nn.modules", "torch.optim")):
            found = Source(frame.f_code.co_filename, line)
    return found
