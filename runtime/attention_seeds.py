"""Makes the seeds of memory-efficient attention look the same whether or not forward was captured.

That op returns its seed and offset on the host, or on the GPU during a capture. A checkpoint raises if a recomputed
tensor is on another device, and the op's backward reads them where it would have put them itself. So a capture returns
stand-ins on the host, whose storages hold on to the real ones.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_FORWARD = aten._scaled_dot_product_efficient_attention.default
_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
_NAMES = [argument.name for argument in _BACKWARD._schema.arguments]
_SEED, _OFFSET, _DROPOUT = map(_NAMES.index, ("philox_seed", "philox_offset", "dropout_p"))
# Whether a plain forward has put the seeds on the host. Every capture comes after one.
_belong_on_the_host = False


def _stand_in(real: Tensor) -> Tensor:
    made = torch.zeros_like(real, device="cpu")
    made.untyped_storage().captured_seed = real
    return made


def _forward(*args: Any, **kwargs: Any) -> Any:
    global _belong_on_the_host
    output, log_sum_exp, seed, offset = _FORWARD._op(*args, **kwargs)
    _belong_on_the_host |= seed.is_cpu
    if _belong_on_the_host and seed.is_cuda:
        seed, offset = _stand_in(seed), _stand_in(offset)
    return output, log_sum_exp, seed, offset


def _backward(*given: Any, **kwargs: Any) -> Any:
    args = list(given)
    for position in (_SEED, _OFFSET) if args[_DROPOUT] else ():
        if (real := getattr(args[position].untyped_storage(), "captured_seed", None)) is not None:
            args[position] = real if torch.cuda.is_current_stream_capturing() else real.cpu()
    return _BACKWARD._op(*args, **kwargs)


ENTRY_POINTS = {_FORWARD: _forward, _BACKWARD: _backward}
