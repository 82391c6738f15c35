"""Private names for tensors, ops, dispatch and autograd. The rest of the frontend takes them from here."""

from torch import (
    _add_batch_dim as add_batch_dim,
    _fused_sdp_choice as fused_sdp_choice,
    _remove_batch_dim as remove_batch_dim,
)
from torch._C import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    _will_engine_execute_node as will_engine_execute_node,
)
from torch._C._autograd import (
    CreationMeta,
    _get_creation_meta as get_creation_meta,
    _unsafe_set_version_counter as unsafe_set_version_counter,
)
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import _get_sequence_nr as get_sequence_nr
from torch.nn.attention import _cur_sdpa_kernel_backends as cur_sdpa_kernel_backends
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes as disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_leaves, tree_map
