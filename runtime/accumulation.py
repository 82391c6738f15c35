"""Lets a matmul or a replay add a weight's gradient to the `.grad` that it has already, where nothing could tell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fusecut.runtime import torch_api
from fusecut.runtime.host_support import is_lazy


class Accumulation:
    """For one run of a backward with `count` results."""

    def __init__(self, count: int) -> None:
        # The nodes that the gradients go to, by their positions.
        self.following: dict[int, Any] = {}
        # The addresses of the `.grad`s that `takes` has promised.
        self.taken: set[int] = set()
        node: Any = torch_api.current_node()
        # The check fails if the caller names the inputs, as in `autograd.grad`. `create_graph` keeps the graph.
        if not hasattr(node, "needs_input_grad") or not torch_api.reaches_all_leaves():
            return
        if torch.is_grad_enabled() or torch_api.keeps_graph():
            return
        positions = [position for position, is_needed in enumerate(node.needs_input_grad) if is_needed]
        following = [each for each, _ in node.next_functions if each]
        # The counts differ where AOTAutograd has taken a tensor subclass apart.
        if len(node.needs_input_grad) == count and len(positions) == len(following):
            self.following = dict(zip(positions, following))

    def takes(self, dtypes: Mapping[int, torch.dtype]) -> bool:
        """Whether `add_all` may get the gradients at these positions."""
        for position, dtype in dtypes.items():
            if (total := _total(self.following.get(position), dtype)) is None or total.data_ptr() in self.taken:
                return False
            self.taken.add(total.data_ptr())
        return True

    def add_all(self, gradients: Mapping[int, Tensor]) -> None:
        if gradients:
            torch_api.foreach_add_([self.following[at].variable.grad for at in gradients], list(gradients.values()))

    def add(self, positions: Sequence[int], left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> bool:
        """Adds the matmul to the gradients at `positions`, which are its rows. Returns False if it may not."""
        totals = [_total(self.following.get(position), dtype or left.dtype) for position in positions]
        found = [total for total in totals if total is not None and total.is_contiguous()]
        if len(found) < len(totals) or not _lie_in_a_row(found):
            return False
        rows, columns = left.shape[0], right.shape[1]
        if found[0].device != left.device or sum(total.numel() for total in found) != rows * columns:
            return False
        whole = torch_api.view(found[0], (rows, columns), (columns, 1), 0)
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
        leaf = self.following[position].variable
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return leaf.new_zeros(()).expand(leaf.shape) if is_distributed else None


def _total(node: Any, dtype: torch.dtype) -> Tensor | None:
    """The `.grad` that `node` would add to, if nothing else would see the gradient."""
    leaf: Any = getattr(node, "variable", None)
    if type(leaf) not in (Tensor, torch.nn.Parameter) or type(total := leaf.grad) is not Tensor:
        return None
    if not leaf.requires_grad:  # it was frozen after forward, and autograd drops its gradient
        return None
    if leaf._backward_hooks or leaf._post_accumulate_grad_hooks or total.requires_grad or total.dtype is not dtype:
        return None
    is_plain = total.layout is torch.strided and not (is_lazy(total) or total.is_conj())
    return total if is_plain and _is_on_the_default_stream(total) and not _has_hooks(node) else None


def _has_hooks(node: Any) -> bool:
    """A node shows its hooks only through the handle of one more. DDP's, which are C++, read nothing but `.grad`."""
    for register in (node.register_prehook, node.register_hook):
        with register(_has_hooks) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _lie_in_a_row(totals: Sequence[Tensor]) -> bool:
    """In one storage, as the gradients of a merged matmul do that autograd took for its first `.grad`s."""
    return all(
        torch_api.is_alias_of(first, second) and second.data_ptr() == first.data_ptr() + first.nbytes
        for first, second in pairwise(totals)
    )


def _is_on_the_default_stream(tensor: Tensor) -> bool:
    """Another may be capturing, or differ from the stream on which autograd adds other gradients."""
    return not tensor.is_cuda or torch_api.current_stream(tensor.device.index) == 0
