"""What the runtime needs of PyTorch's private API, but for its allocator, its flags and stream capture."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch._C._dynamo import guards


def _for_cuda(name: str) -> Any:
    """A build for the CPU lacks it."""
    return getattr(torch._C, name, None)


# These skip the dispatcher, and so autograd too.
view, empty_cuda = guards._reinterpret_tensor, guards._empty_strided_cuda
current_stream = _for_cuda("_cuda_getCurrentRawStream")
is_capturing = _for_cuda("_cuda_isCurrentStreamCapturing")
exchange_device, restore_device = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
spin = torch.cuda._sleep

has_storage, is_alias_of = torch._C._has_storage, torch._C._is_alias_of
storage_at, storage_use_count = torch._C._construct_storage_from_data_pointer, torch._C._storage_Use_Count
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
DisableAutocast = torch._C._DisableAutocast

# The innermost pair of hooks, even while compiling has turned them off.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
# Of the backward that is running: its node, whether it retains the graph, and whether it goes to all leaves.
current_node = torch._C._current_autograd_node
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
reaches_all_leaves = torch.autograd._is_checkpoint_valid


def is_in_backward() -> bool:
    """Whether autograd has called this code, which on a GPU it does on a thread of its own while the caller's waits."""
    return torch._C._current_graph_task_id() != -1
