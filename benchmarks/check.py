"""Comparison with eager's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """‖actual - expected‖ / ‖expected‖, each side taken as one long vector."""
    differences, norms = [], []
    for ours, theirs in zip(actual, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise ValueError(f"got {ours.dtype} {ours.shape} where eager has {theirs.dtype} {theirs.shape}")
        reference = theirs.detach().float()
        differences.append((ours.detach().float() - reference).norm())
        norms.append(reference.norm())
    return (torch.stack(differences).norm() / torch.stack(norms).norm()).item()


def verdict(*errors_and_limits: tuple[float, float]) -> dict[str, Any]:
    """A result's status, with the error that comes closest to its limit. NaN never passes."""
    for error, limit in errors_and_limits:
        if not error <= limit:
            return {"status": "WRONG", "error": error, "limit": limit}
    error, limit = max(errors_and_limits, key=lambda pair: pair[0] / pair[1])
    return {"status": "ok", "error": error, "limit": limit}
