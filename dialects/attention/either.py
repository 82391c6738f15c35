"""`fusecut.either %library, %generated, <call>`: a result, or a gradient, of an attention that was traced both ways.

Autograd derives another backward for each way, so both must be traced before the IR can choose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecut.dialects.custom_ops import define
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.matmul import matrix_rate
from fusecut.dialects.target import Target


class Call(NamedTuple):
    """What the time of an attention depends on. All `either` ops of one call have the same."""

    # Batch, heads, queries, keys, and the larger size of a head.
    sizes: Sequence[Any]
    # `none`, `causal`, `mask`, or `bias` for a dense one that is learned or differs between heads.
    masking: str
    is_trained: bool

    def plain_seconds(self, like: Layout, target: Target) -> float:
        """For forward's two matmuls at the library's best rate, on all scores that are not known to be masked."""
        operations = 4.0 * math.prod(map(expr.example, (*self.sizes[:3], self.sizes[4]))) * self.keys_seen
        return operations / (matrix_rate(target, like.device, like.dtype.itemsize) * target.tuning.attention_rate)

    @property
    def keys_seen(self) -> float:
        """By a query, in the mean."""
        return expr.example(self.sizes[3]) / (2 if self.masking == "causal" else 1)

    @property
    def has_fixed_lengths(self) -> bool:
        return all(isinstance(length, int) for length in self.sizes[2:4])


def _like(library: Tensor, generated: Tensor, *call: Any) -> Tensor:
    """The two mostly have the same strides. Where not, the way that is likely to lose needs a copy."""
    return torch.empty_like(library if Call(*call).masking == "bias" else generated)


EITHER = define(
    "either",
    "(Tensor library, Tensor generated, SymInt[] sizes, str masking, bool is_trained) -> Tensor",
    lambda library, *rest: _like(library, *rest).copy_(library),
    _like,
)
