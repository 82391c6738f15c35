"""`fusecut.live_rows %flags, size`: the tables with which the flagged rows are gathered and put back.

It gives the row in each of `size` places, whether that place only repeats the last flagged row, and the place of each
of all rows. With no flagged row, or more than `size`, the tables are of no use but stay within bounds.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fusecut.dialects.custom_ops import define


def _tables(flags: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    ranks, wanted = flags.cumsum(0), torch.arange(1, size + 1, device=flags.device)
    return torch.searchsorted(ranks, wanted.minimum(ranks[-1])), wanted > ranks[-1], (ranks - 1).clamp_(0, size - 1)


def _empty_tables(flags: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    return flags.new_empty(size, dtype=torch.int64), flags.new_empty(size), torch.empty_like(flags, dtype=torch.int64)


LIVE_ROWS = define("live_rows", "(Tensor flags, SymInt size) -> (Tensor, Tensor, Tensor)", _tables, _empty_tables)
