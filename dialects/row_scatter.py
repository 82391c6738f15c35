"""`fusecut.row_scatter %index, %source, length`: for each row, the sums of its elements at each index, in float32.

It is `zeros.scatter_add(-1, index, source)`, the gradient of a gather, which has checked the indices.
"""

from __future__ import annotations

from torch import Tensor

from fusecut.dialects.custom_ops import define


def _empty(index: Tensor, source: Tensor, length: int) -> Tensor:
    return source.new_empty(*source.shape[:-1], length)


def _scatter(index: Tensor, source: Tensor, length: int) -> Tensor:
    return _empty(index, source, length).float().zero_().scatter_add_(-1, index, source.float()).to(source.dtype)


ROW_SCATTER = define("row_scatter", "(Tensor index, Tensor source, int length) -> Tensor", _scatter, _empty)
