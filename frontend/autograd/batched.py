"""Batched gradients, as from `is_grads_batched=True` or a vectorized Jacobian. Backward runs once for each sample."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusecut.codegen.host.program import Program
from fusecut.dialects import facts
from fusecut.frontend.torch_api.tensors import add_batch_dim, is_legacy_batchedtensor, remove_batch_dim
from fusecut.runtime.graphs.replayable import Run

# Autograd batches with PyTorch's older `vmap`, which numbers its levels from 1.
_LEVEL = 1


def is_batched(value: Any) -> bool:
    return isinstance(value, Tensor) and is_legacy_batchedtensor(value)


def for_each_sample(program: Program, backward: Run, args: list[Any]) -> list[Any]:
    """`backward` runs `program`, or a form of it for other absent tangents."""
    nodes = (node for plan in program.plans() for node in plan.function.nodes)
    if program.plan.written_arguments() or any(map(facts.has_effect, nodes)):
        raise RuntimeError("batched gradients would repeat a write or a collective in this compiled backward")
    batches = {n: remove_batch_dim(arg, _LEVEL, 1, 0) for n, arg in enumerate(args) if is_batched(arg)}
    if any(map(is_batched, batches.values())) or not all(map(len, batches.values())):
        raise RuntimeError("compiled code takes one batch of gradients, which must not be empty")
    samples = (dict(zip(batches, sample)) for sample in zip(*batches.values()))
    results = [backward([sample.get(n, arg) for n, arg in enumerate(args)]) for sample in samples]
    return [
        add_batch_dim(torch.stack(each), 0, _LEVEL) if isinstance(each[0], Tensor) else each[0]
        for each in zip(*results)
    ]
