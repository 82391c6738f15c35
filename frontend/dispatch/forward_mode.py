"""Forward-mode AD. Kernels carry no tangents and Dynamo does not look for any, so a call with one runs uncompiled."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.autograd import forward_ad

from fusecut.frontend import record
from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.torch_api import guards

HAS_TANGENT = "an input has a forward-mode tangent"


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    """Only what is compiled inside a `dual_level` checks its inputs. Entering one compiles the graph again."""
    guards.guard_dual_level()
    if forward_ad._current_level < 0:
        return compiled

    def run(*args: Any) -> Any:
        if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
            record.uncompiled(HAS_TANGENT)
            return compilation.uncompiled(*args)
        return compiled(*args)

    return run
