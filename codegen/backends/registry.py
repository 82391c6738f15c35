"""The backends, and the choice between them."""

from __future__ import annotations

import math

from fusecut.codegen.backends.aten import AtenBackend
from fusecut.codegen.backends.attention.backend import AttentionBackend
from fusecut.codegen.backends.base import Backend
from fusecut.codegen.backends.calls import CallBackend
from fusecut.codegen.backends.depthwise.backend import DepthwiseBackend
from fusecut.codegen.backends.loops.backend import LoopBackend
from fusecut.codegen.backends.matmul.backend import MatmulBackend
from fusecut.codegen.backends.row_scatter import RowScatterBackend
from fusecut.dialects.ir.graph import Node
from fusecut.dialects.target import Target

BACKENDS: list[Backend] = [
    LoopBackend(),
    MatmulBackend(),
    AttentionBackend(),
    DepthwiseBackend(),
    RowScatterBackend(),
    CallBackend(),
    AtenBackend(),
]


def backend_for(node: Node, target: Target) -> Backend:
    """Of the backends that can run the op, the one that offers the least time."""
    able = [backend for backend in BACKENDS if backend.can_run(node, target)]
    return able[0] if len(able) == 1 else min(able, key=lambda backend: backend.seconds(node, target))


def seconds(node: Node, target: Target) -> float:
    """The least offer. It is infinite for a group with a root that no backend takes."""
    return min((each.seconds(node, target) for each in BACKENDS if each.can_run(node, target)), default=math.inf)
