"""`fusecut.export`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusecut.codegen.standalone.errors import ExportError
from fusecut.codegen.standalone.module import Port, Standalone, write_module
from fusecut.codegen.standalone.steps import MAX_BINDINGS
from fusecut.dialects.attention.ops import SCORES
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Module
from fusecut.dialects.mlir.context import compiling
from fusecut.dialects.target import H100, Target, for_gpu
from fusecut.frontend.export import files, shapes
from fusecut.frontend.export.boundary import Boundary, boundary
from fusecut.frontend.export.capture import Captured, capture
from fusecut.frontend.torch_api import patches
from fusecut.frontend.torch_api.tensors import pytree
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import PIPELINE, PassRunner, to_mlir

_DEVICES = {"cuda": "cuda:0", "cpu": "cpu"}
# The rest of a kernel's bindings is for the partial results of reductions.
_HARDWARE = Target(
    replace(H100, matrix_instruction="", matmul_pipeline=""), max_operands=MAX_BINDINGS - 4, has_generator=False
)
_OPTIONS = Options(fuse_single_ops=True)


def export(
    fn_or_module: Any,
    args: Sequence[Any] | Mapping[str, Any] | Tensor,
    path: str | os.PathLike[str],
    *,
    target: str = "cuda",
    training: bool = False,
    dynamic_shapes: Any = None,
) -> str:
    """Writes the call as one IREE module at `path`, and returns the shell command that runs it on `args`.

    `args` is a tuple of positional arguments or a dict of keyword arguments. With `training`, the module has a
    `backward` function too. `dynamic_shapes` follows `torch.export`. Raises `fusecut.ExportError`.
    """
    if not callable(fn_or_module):
        raise TypeError(f"fusecut.export takes a function or a module, not {type(fn_or_module).__name__}")
    if not isinstance(args, tuple | list | Mapping | Tensor):
        raise TypeError(f"args must be a tuple, a dict or a tensor, not {type(args).__name__}")
    if target not in _DEVICES:
        raise ValueError(f"target must be 'cuda' or 'cpu', not {target!r}")
    path = Path(path).expanduser().absolute()
    if path.suffix != ".vmfb" or path.is_dir():
        raise ValueError(f"the path of a module must name a .vmfb file: {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")

    given = ((), dict(args)) if isinstance(args, Mapping) else ((args,) if isinstance(args, Tensor) else args, {})
    positional, keywords = pytree.tree_map_only(Tensor, _as_input, given)
    inputs = [leaf for leaf in pytree.tree_leaves((positional, keywords)) if isinstance(leaf, Tensor)]
    fn = getattr(fn_or_module, "_orig_mod", fn_or_module)
    varying = shapes.mark_varying(fn, positional, keywords, dynamic_shapes)
    patches.warn_if_untested()
    dump, standalone_target = Dump.from_environment(), replace(_HARDWARE, tuning=for_gpu(None).tuning)

    def trace(*without: str) -> Captured:
        return capture(fn, positional, keywords, training, replace(_OPTIONS, without=without), standalone_target, dump)

    def lower(captured: Captured) -> tuple[Boundary, Standalone]:
        traced = boundary(captured, inputs, _names_in(fn), _DEVICES[target])
        if training and not traced.results.get("backward"):
            raise ExportError("cannot export for training: no result depends on a tensor that requires a gradient")
        requirements = shapes.requirements(varying, traced.inputs, captured.examples)
        with compiling():
            module = Module(
                {"joint" if training else "forward": traced.function}, standalone_target, _OPTIONS.as_attributes()
            )
            return traced, write_module(PassRunner(to_mlir(module), dump).run(PIPELINE), traced.results, requirements)

    captured = trace()
    try:
        traced, standalone = lower(captured)
    except ExportError as error:
        if not any(node.target == SCORES for node in captured.function.nodes):
            raise
        traced, standalone = lower(trace("generate-attention"))
        warnings.warn(f"the exported attention stores its scores. Without them, fusecut {error}", stacklevel=2)
    dump.text("module.iree", standalone.source)

    ports = [port for signature in standalone.signatures.values() for port in signature.inputs]
    examples = traced.examples | _invented(ports)
    files.write_files(path, target, standalone, traced.parameters, examples)
    return files.command(path, target, standalone.signatures, bool(traced.parameters))


def _as_input(tensor: Tensor) -> Tensor:
    """Each input is contiguous and apart from the others, even where the example passes one tensor twice."""
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)


def _names_in(fn: Any) -> dict[int, str]:
    module = getattr(fn, "__self__", fn)
    if not isinstance(module, torch.nn.Module):
        return {}
    return {id(tensor): name for name, tensor in chain(module.named_parameters(), module.named_buffers())}


def _invented(ports: Sequence[Port]) -> dict[str, Tensor]:
    """An RNG state, and the tangents for the gradient of the scalar results, or of all if there is none."""
    tangents = [port for port in ports if port.name.startswith("tangent")]
    has_loss = any(not port.sizes for port in tangents)
    return {"rng": torch.zeros(2, dtype=torch.int64)} | {
        name: torch.full([expr.example(size) for size in sizes], not (has_loss and sizes), dtype=dtype)
        for name, sizes, dtype in tangents
    }
