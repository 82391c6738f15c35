"""Turns a flag for each row into the tables with which a backward gathers its live rows and puts them back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def tables(sets: Sequence[Tensor], multiple: int) -> tuple[list[int], list[Any]]:
    """The rows in each set, and the last arguments of `skip`. It queues all its work before it waits for the device."""
    counts, found = [], []
    for flags in sets:
        is_dead, ranks = flags.flatten().logical_not(), flags.flatten().cumsum(0)
        order = F.pad(is_dead.argsort(stable=True), (0, -len(is_dead) % multiple))
        is_filler = torch.arange(len(order), device=order.device) >= ranks[-1]
        found.append((order.where(~is_filler, order[0]), is_filler, (ranks - 1).clamp_min(0), is_dead))
        counts.append(ranks[-1])
    sizes, args = torch.stack(counts).tolist(), list[Any]()
    for size, (rows, is_filler, *of_all_rows) in zip(sizes, found):
        units = -(-size // multiple)
        args += [units, rows[: units * multiple], is_filler[: units * multiple], *of_all_rows]
    return sizes, args
