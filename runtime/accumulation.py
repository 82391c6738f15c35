"""Lets a matmul add a weight's gradient to the `.grad` that it has already, where nothing could tell."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards


class Accumulation:
    """For one run of a backward with `count` results."""

    def __init__(self, count: int) -> None:
        # The inputs that are leaves, by their positions.
        self.leaves: dict[int, Tensor | None] = {}
        node: Any = torch._C._current_autograd_node()
        # The check fails if the caller names the inputs, as in `autograd.grad`. `create_graph` keeps the graph.
        if not hasattr(node, "needs_input_grad") or not torch.autograd._is_checkpoint_valid():
            return
        if torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph():
            return
        positions = [position for position, is_needed in enumerate(node.needs_input_grad) if is_needed]
        leaves = [getattr(following, "variable", None) for following, _ in node.next_functions if following]
        # The counts differ where AOTAutograd has taken a tensor subclass apart.
        if len(node.needs_input_grad) == count and len(positions) == len(leaves):
            self.leaves = dict(zip(positions, leaves))

    def add(self, positions: Sequence[int], left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> bool:
        """Adds the product to the gradients at `positions`, which are its rows. Returns False if it may not."""
        totals = [_total(self.leaves.get(position), dtype or left.dtype) for position in positions]
        found = [total for total in totals if total is not None]
        if len(found) < len(totals) or not _lie_in_a_row(found) or not _is_on_the_default_stream(left):
            return False
        rows, columns = left.shape[0], right.shape[1]
        if found[0].device != left.device or sum(total.numel() for total in found) != rows * columns:
            return False
        whole = guards._reinterpret_tensor(found[0], (rows, columns), (columns, 1), 0)
        if dtype is None:
            whole.addmm_(left, right)
        else:
            torch.ops.aten.addmm.dtype_out(whole, left, right, dtype, out=whole)
        torch.autograd.graph.increment_version(found)
        return True

    def rest(self, position: int) -> Tensor | None:
        """What autograd gets for a gradient that has been added.

        DDP reads `.grad` on a stream that autograd makes wait only for a gradient that is not None.
        """
        leaf = self.leaves[position]
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return leaf.new_zeros(()).expand(leaf.shape) if leaf is not None and is_distributed else None


def _total(leaf: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if leaf is None or type(total := leaf.grad) is not Tensor or type(leaf) not in (Tensor, torch.nn.Parameter):
        return None
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks or total.requires_grad or total.dtype is not dtype:
        return None
    is_plain = total.layout is torch.strided and not (total.is_neg() or total.is_conj() or total._is_zerotensor())
    return total if is_plain and total.is_contiguous() else None


def _lie_in_a_row(totals: Sequence[Tensor]) -> bool:
    """In one storage, as the gradients of a merged matmul do that autograd took for its first `.grad`s."""
    return all(
        torch._C._is_alias_of(first, second) and second.data_ptr() == first.data_ptr() + first.nbytes
        for first, second in pairwise(totals)
    )


def _is_on_the_default_stream(tensor: Tensor) -> bool:
    """Another may be capturing, or differ from the stream on which autograd adds other gradients."""
    return not tensor.is_cuda or torch._C._cuda_getCurrentRawStream(tensor.device.index) == 0
