"""`fusecut.compile`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from fusecut.frontend.compiled_module import Settings, twin_of, watched
from fusecut.pipelines.options import Options, with_mode

# Each release adds some, such as `recompile_limit`.
_OF_TORCH_COMPILE = inspect.signature(torch.compile).parameters.keys() - {"model", "backend"}


def compile(
    fn_or_module: Any = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    disable: bool = False,
    options: Mapping[str, Any] | None = None,
    **named: Any,
) -> Any:
    """Compiles a function or module, on its first call, for the device that its tensors are on.

    Without `fn_or_module` it returns a decorator. The other parameters are those of `torch.compile`. The options, by
    name or in `options`, are `loss_only` and the fields of `fusecut.pipelines.options.Options`.
    """
    for_dynamo = {name: named.pop(name) for name in named.keys() & _OF_TORCH_COMPILE}
    for_dynamo |= {"dynamic": dynamic, "fullgraph": fullgraph}
    options = with_mode(mode, {**(options or {}), **named})
    if not isinstance(is_loss_only := options.pop("loss_only", False), bool):
        raise TypeError(f"loss_only must be True or False, not {is_loss_only!r}")
    Options.of(**options)
    if fn_or_module is None:
        return partial(compile, disable=disable, loss_only=is_loss_only, **for_dynamo, **options)
    if not callable(fn_or_module):
        raise TypeError(f"fusecut.compile takes a function or a module, not {type(fn_or_module).__name__}")
    if disable:
        return fn_or_module
    settings = Settings(options, for_dynamo, is_loss_only)
    if isinstance(fn_or_module, torch.nn.Module) and not isinstance(fn_or_module, torch.jit.ScriptModule):
        return twin_of(fn_or_module, settings)
    compiled, owner = settings.compile(fn_or_module), getattr(fn_or_module, "__self__", None)
    return (
        watched(compiled, owner) if isinstance(owner, torch.nn.Module) and owner.forward == fn_or_module else compiled
    )
