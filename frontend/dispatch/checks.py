"""The checks around a call, as one list. Each file's `around` adds one, where the graph needs it."""

from __future__ import annotations

from fusecut.frontend.dispatch import (
    double_backward,
    forward_mode,
    frozen_views,
    inner_gradients,
    mask_variants,
    overlap,
    pending_inputs,
)
from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled

# From the inside out: a call meets the last one first.
CHECKS = (
    mask_variants,
    double_backward,
    frozen_views,
    forward_mode,
    overlap,  # around those, as the rewrites' proofs, and the masks that are read, assume inputs that lie apart
    pending_inputs,  # around all that read a tensor's address or elements
    inner_gradients,
)


def checked(compiled: Compiled, compilation: Compilation) -> Compiled:
    for check in CHECKS:
        compiled = check.around(compiled, compilation)
    return compiled
