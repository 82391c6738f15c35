"""Custom ops that write their arguments, for random programs to call."""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("sweeps::accumulate", mutates_args=("target",))
def accumulate(target: Tensor, amount: Tensor) -> None:
    target.copy_(target * 2 + amount)


@torch.library.custom_op("sweeps::exchange", mutates_args=("first", "second"))
def exchange(first: Tensor, second: Tensor) -> None:
    """Each write is read back, so the result tells whether the two still share their storage."""
    first.add_(second.mean())
    second.sub_(first.mean())


@torch.library.custom_op("sweeps::step_all", mutates_args=("targets", "extra"))
def step_all(targets: list[Tensor], extra: Tensor | None, amount: Tensor) -> Tensor:
    for target in targets if extra is None else [*targets, extra]:
        target.add_(amount.mean())
    return amount.sum()


step_all.register_fake(lambda targets, extra, amount: amount.new_empty(()))
