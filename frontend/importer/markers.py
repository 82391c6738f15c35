"""Ops that the rewrites leave in a graph for the importer, which turns them into counters, views and ATen ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx


def nothing(*args: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


def marker(name: str, parameters: str, run: Any = nothing, fake: Any = nothing, results: str = "Tensor") -> Any:
    torch.library.custom_op(f"fusecut::{name}", run, mutates_args=(), schema=f"({parameters}) -> {results}")
    torch.library.register_fake(f"fusecut::{name}", fake)
    return getattr(torch.ops.fusecut, name).default


# The next path in the innermost body. The random ops that follow are numbered from it, too.
SITE = fx.node.has_side_effect(marker("site", ""))
# The start and end of a body, which a trace may inline. `part` tells apart the bodies of one op.
ENTER = fx.node.has_side_effect(marker("enter", "Tensor path, Tensor? iteration, int part"))
LEAVE = fx.node.has_side_effect(marker("leave", ""))
# A gradient that exists whenever one of `causes` does.
TIED = marker(
    "tied",
    "Tensor gradient, Tensor[] causes",
    lambda gradient, causes: gradient.clone(),
    lambda gradient, causes: gradient.new_empty_strided(gradient.shape, gradient.stride()),
)
