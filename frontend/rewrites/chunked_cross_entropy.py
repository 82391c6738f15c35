"""A linear layer with its cross-entropy, computed in chunks of rows. `chunk-loss` puts it into a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusecut.frontend.rewrites.chunk_sizes import sizes


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *settings: Any) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden.flatten(0, -2), weight, bias, labels, torch.is_grad_enabled(), *settings)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        has_backward: bool,
        ignored: int,
        smoothing: float,
        is_mean: bool,
        chunks: int,
        matmul_dtype: torch.dtype,
        result_dtype: torch.dtype,
    ) -> Tensor:
        wide = torch.promote_types(matmul_dtype, torch.float32)
        wanted = [has_backward and needed for needed in ctx.needs_input_grad[:3]]
        ctx.dtypes = [None if operand is None else operand.dtype for operand in (hidden, weight, bias)]
        hidden, weight = hidden.to(matmul_dtype), weight.to(matmul_dtype)
        bias = None if bias is None else bias.to(matmul_dtype)
        rows, classes = hidden.shape[0], weight.shape[0]
        is_counted = labels != ignored
        columns = torch.arange(classes, device=hidden.device)
        labels = columns.gather(0, labels.where(is_counted, 0))  # which checks their range
        losses, d_hidden = [], []
        d_weight = d_bias = None
        for x, label, counts in zip(*(tensor.split(sizes(rows, chunks)) for tensor in (hidden, labels, is_counted))):
            log_p = torch.nn.functional.linear(x, weight, bias).to(wide).log_softmax(1)
            is_label = columns == label[:, None]
            # Where a kernel reads the row again anyway, a gather would keep it from overwriting the logits.
            picked = log_p.where(is_label, 0).sum(1) if any(wanted) else log_p.gather(1, label[:, None]).squeeze(1)
            loss = (smoothing - 1) * picked
            losses.append((loss - smoothing * log_p.mean(1) if smoothing else loss).where(counts, 0).sum())
            if not any(wanted):
                continue
            d_logits = log_p.exp() - is_label.to(wide) * (1 - smoothing) - smoothing / classes
            d_logits = d_logits.where(counts[:, None], 0).to(matmul_dtype)
            if wanted[0]:
                d_hidden.append(d_logits @ weight)
            if wanted[1]:
                d_weight = _plus(d_weight, (d_logits.t() @ x).to(wide))
            if wanted[2]:
                d_bias = _plus(d_bias, d_logits.sum(0, dtype=wide))
        count = is_counted.sum().to(wide)
        ctx.is_mean = is_mean
        ctx.save_for_backward(count, is_counted, torch.cat(d_hidden) if d_hidden else None, d_weight, d_bias)
        total = torch.stack(losses).sum()
        return (total / count if is_mean else total).to(result_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, is_counted, *gradients = ctx.saved_tensors
        scale = grad.to(count.dtype) / (count if ctx.is_mean else 1)
        # Eager gives an ignored row zeros, also where the loss was divided by a count of 0.
        scales = scale.where(is_counted[:, None], 0), *[scale.where(count > 0, 0)] * 2
        scaled = [
            gradient if gradient is None else (gradient.to(scale.dtype) * factor).to(dtype)
            for gradient, factor, dtype in zip(gradients, scales, ctx.dtypes)
        ]
        return *scaled, *[None] * 8


def _plus(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total + part
