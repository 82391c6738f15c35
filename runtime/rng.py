"""The Philox state of one call, taken from PyTorch's generator."""

from __future__ import annotations

import torch


def next_state(device: torch.device | str) -> torch.Tensor:
    """A key and a base counter on `device`. The generator advances with no host sync, in a CUDA graph too."""
    return torch.empty(2, dtype=torch.int64, device=device).random_()
