"""Which ops are decomposed, and into what. Our own rules come first, and PyTorch's cover the long tail."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import _decomp

from fusecut.dialects.facts import library
from fusecut.dialects.facts.library import Family
from fusecut.dialects.ir.graph import overloads
from fusecut.frontend.decompositions import foreach, masks, moves, norms, random, reductions, short_rows  # noqa: F401
from fusecut.frontend.decompositions.rules import RULES

# Ops for which PyTorch itself launches several kernels, or makes temporaries.
WORTHWHILE_ALONE = frozenset(overloads("logsumexp.default native_dropout.default _safe_softmax.default"))

# Outside PyTorch's core set of decompositions, but bound by memory like the rest.
_ALSO = """
    linalg_vector_norm repeat tril triu avg_pool1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d aminmax glu elu
"""
# Matmuls, and ops whose decompositions drop a check of the input's values or round in another way.
_NEVER = """
    mv dot vdot addmv addr baddbmm linalg_cross binary_cross_entropy unfold_backward _unsafe_masked_index
    _unsafe_masked_index_put_accumulate multi_margin_loss multilabel_margin_loss_forward im2col col2im linspace logspace
"""


@cache
def _borrowed() -> dict[Any, Callable[..., Any]]:
    core, also, never = _decomp._core_aten_decompositions_post_autograd(), _ALSO.split(), _NEVER.split()

    def is_wanted(op: Any) -> bool:
        if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op._schema.is_mutable or op.is_view:
            return False
        name = op.overloadpacket.__name__
        if name in never or library.about(op).family is not Family.OTHER or name.startswith("unsafe_"):
            return False
        return op in core or name in also or torch.Tag.pointwise in op.tags

    return {op: rule for op, rule in _decomp.decomposition_table.items() if is_wanted(op)}


@cache
def rule_for(op: Any, is_native: bool = False) -> Callable[..., Any] | None:
    """A function with the op's signature. It may return `NotImplemented`.

    An op that the passes know has one only for the arguments that its own kernel refuses.
    """
    return RULES.get(str(op)) or (None if is_native else _borrowed().get(op))
