"""Forward-mode AD. Kernels carry no tangents and Dynamo does not look for any, so a call with one runs uncompiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from fusecut.frontend import guards, record

HAS_TANGENT = "an input has a forward-mode tangent"


def guarded_against_tangents(compiled: Callable[..., Any], uncompiled: Callable[..., Any]) -> Callable[..., Any]:
    """Only what is compiled inside a `dual_level` checks its inputs. Entering one compiles the graph again."""
    guards.guard_dual_level()
    if forward_ad._current_level < 0:
        return compiled

    def run(*args: Any) -> Any:
        if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
            record.uncompiled(HAS_TANGENT)
            return uncompiled(*args)
        return compiled(*args)

    return run
