"""Keeps cuDNN's attention from running a backward plan that was built for other strides.

PyTorch 2.11 finds a plan by the layouts of the queries, keys and values. The plan also fixes those of the result and of
its gradient, and with others it reads the wrong elements. So each plan gets the layouts that it was built for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
_DROPOUT = [argument.name for argument in BACKWARD._schema.arguments].index("dropout_p")
_ALIGNMENT = 16
# By a part of what finds a plan: the strides of the gradient and of the result. PyTorch forgets no plan either.
_layouts: dict[tuple, list[tuple[int, ...]]] = {}


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own where cuDNN can take them."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return strides if strides[-1] == 1 else torch.empty(tensor.shape, device="meta").stride()


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    is_alike = all(size == 1 or own == wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), strides))
    if is_alike and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def backward(*given: Any, **kwargs: Any) -> Any:
    args = list(given)
    gradient, query, key, value, result = args[:5]
    plan = query.shape, query.stride(), key.shape, key.stride(), value.shape, value.stride()
    if plan not in _layouts:
        _layouts[plan] = [_dense_strides(gradient), _dense_strides(result)]
    args[0], args[4] = map(_with_strides, (gradient, result), _layouts[plan])
    # Plans are compared by their bytes, so this keeps ours apart from those that eager code builds.
    args[_DROPOUT] = args[_DROPOUT] or -0.0
    return BACKWARD._op(*args, **kwargs)
