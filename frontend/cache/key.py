"""The keys of a graph in the cache. One covers all that can change its trace, and the other the trace itself."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import TensorifyState

from fusecut.frontend.cache.fingerprint import Fingerprint, check_pytorch_is_unpatched
from fusecut.frontend.errors import Unseen
from fusecut.frontend.graphs.dynamo_graph import example, state_of
from fusecut.frontend.graphs.storage import storage_of
from fusecut.runtime import library_flags

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
# What tracing reads, beside `library_flags`.
_FLAGS = (
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_anomaly_enabled, torch.get_default_dtype),
    *(torch._C._get_default_device, torch._C._is_fwd_grad_enabled, torch._C._is_torch_function_enabled),
    *(torch._C._get_deterministic_algorithms_warn_only, torch._C._get_deterministic_fill_uninitialized_memory),
    *(torch._C._get_flash_sdp_enabled, torch._C._get_mem_efficient_sdp_enabled, torch._C._get_math_sdp_enabled),
    *(torch._C._get_cudnn_sdp_enabled, torch._C._get_sdp_priority_order, torch._C._get_mkldnn_enabled),
    *(torch._C._get_math_sdp_allow_fp16_bf16_reduction, torch.is_autocast_cache_enabled, torch.get_num_threads),
    torch._C._is_view_replay_enabled,
)


@cache
def code_version() -> str:
    """Changes with any edit of fusecut's source, which its version number does not."""
    digest = hashlib.sha256()
    for layer in sorted(Path(__file__).parents[2].iterdir()):
        for path in sorted(path for pattern in ("*.py", "*.mlir") for path in layer.rglob(pattern)):
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {version('torch-mlir')}"


def _versions() -> Fingerprint:
    (made := Fingerprint()).text(code_version(), sys.version, torch.__version__, torch.version.git_version)
    return made


def key_of_ir(bytecode: bytes, *settings: object) -> str:
    """The passes read nothing but the module."""
    (made := _versions()).text(hashlib.sha256(bytecode).hexdigest(), *settings)
    return made.digest()


def key_of(gm: fx.GraphModule, inputs: Sequence[Any], shape_env: Any, *settings: object) -> str:
    """Raises Unseen. `gm` has been rewritten, so it shows what the rewrites read from masks and from the device."""
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        raise Unseen("it is compiled under a `torch.func` transform or a dispatch mode")
    if isinstance((torch._C._autograd._top_saved_tensors_default_hooks(True) or [None])[0], fx.GraphModule):
        raise Unseen("saved-tensor hooks may be traced into it")
    check_pytorch_is_unpatched()
    made = _versions()
    made.text(*settings, *library_flags.current(), *(read() for read in _FLAGS))
    made.text(*((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")))
    for config in (torch._functorch.config, torch.fx.experimental._config):
        made.text(sorted(config.save_config_portable().items()))
    state = state_of(gm)
    made.name(state)
    made.add(gm)
    _add_inputs(made, [*[None] * len(state), *gm.graph.find_nodes(op="placeholder")], [*state, *inputs])
    devices = {getattr(example(node), "device", None) for node in gm.graph.nodes}
    for device in sorted((each for each in devices if getattr(each, "type", None) == "cuda"), key=str):
        made.text(torch.cuda.get_device_name(device), torch.backends.cudnn.version())
    if shape_env is not None:
        made.text(sorted(map(str, shape_env.var_to_range.items())), sorted(map(str, shape_env.replacements.items())))
        asserted = (each for found in shape_env.deferred_runtime_asserts.values() for each in found)
        made.text(*(str(guard.expr) for guard in (*shape_env.guards, *asserted)))
        made.text(sorted(TensorifyState.force_specializations))
    return made.digest()


def _add_inputs(made: Fingerprint, placeholders: Sequence[fx.Node | None], inputs: Sequence[Any]) -> None:
    """The real input says what kind it is and which it shares memory with, and Dynamo's example which sizes vary."""
    firsts: dict[Any, int] = {}
    for position, (node, given) in enumerate(zip(placeholders, inputs, strict=True)):
        if isinstance(given, _NUMBERS):
            made.add(given)
            continue
        if type(given) not in _PLAIN_TENSORS or storage_of(given) is None:
            raise Unseen(f"it takes a `{type(given).__qualname__}` that is not a plain strided tensor")
        traced = example(node) if isinstance(example(node), Tensor) else given
        for each in (given, traced):
            made.add((tuple(each.shape), each.stride(), each.storage_offset(), each.dtype, each.device))
            made.text(each.requires_grad, each.is_leaf, each._is_view(), each.is_conj(), each.is_neg())
        made.add(getattr(traced, "item_memo", None))
        made.text(isinstance(given, torch.nn.Parameter), given.is_inference(), given._is_zerotensor())
        made.text(firsts.setdefault(id(given), position), firsts.setdefault(("in", storage_of(given)), position))
        made.text(node and node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
