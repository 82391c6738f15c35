"""`loss_only=True`: a training call gives its loss and None for its other tensors, so that those need never exist."""

from __future__ import annotations

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from fusecut.frontend.torch_api.dynamo import config, utils
from fusecut.frontend.torch_api.patches import allow_ignored_logging_functions, attribute_names, with_own_code


def _fields(result: Any) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, tuple):
        return dict(zip(getattr(result, "_fields", ()), result))
    # Torch 2.11 cannot trace `is_dataclass` for every type.
    return {name: getattr(result, name) for name in getattr(result, "__dataclass_fields__", ())}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value if isinstance(value, tuple | list) else _fields(value).values()
    return [tensor for item in items for tensor in _tensors(item)]


def _kept(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if name == "loss" or not _tensors(value) else None for name, value in fields.items()}


def _copy_with_loss_only(result: Any) -> Any:
    """It calls no constructor, which might compute with the fields a second time."""
    kind: Any = type(result)
    kept = _kept(_fields(result))
    if kind is dict:
        return kept
    if isinstance(result, tuple):  # torch 2.11 cannot trace `_make`, which only a subclass needs
        return kind(**kept) if kind.__bases__ == (tuple,) else kind._make(kept.values())
    copy, declared = kind.__new__(kind), getattr(result, "__dataclass_fields__", ())
    attributes = {name: getattr(result, name) for name in (*attribute_names(result), *declared)}
    for name, value in _kept(attributes).items():
        holds_items = not declared and isinstance(attributes[name], dict) and "loss" in attributes[name]  # a `UserDict`
        object.__setattr__(copy, name, _kept(attributes[name]) if holds_items else value)
    for name, value in kept.items() if isinstance(result, dict) else ():
        if value is not None or not declared:  # transformers' outputs have no key for a field that is None
            (OrderedDict if isinstance(copy, OrderedDict) else dict).__setitem__(copy, name, value)
    return copy


def without_other_tensors(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function that Dynamo traces."""

    def loss_only(*args: Any, **kwargs: Any) -> Any:
        fields = _fields(result := fn(*args, **kwargs))
        if not torch.is_grad_enabled() or not isinstance(loss := fields.get("loss"), Tensor) or not loss.requires_grad:
            return result
        return _copy_with_loss_only(result)

    return with_own_code(loss_only)


def checked(compiled: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled` is that function for `fn`, compiled."""

    @wraps(fn.forward if isinstance(fn, nn.Module) else fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled(*args, **kwargs)
        breaks = len(utils.graph_break_reasons)
        with config.patch(**fewer_breaks()):
            result = compiled(*args, **kwargs)
        is_training = getattr(getattr(fn, "__self__", fn), "training", True) and any(
            each.requires_grad for each in _tensors(result)
        )
        is_a_loss = isinstance(result, Tensor) and result.dim() == 0
        if is_training and torch.is_grad_enabled() and not is_a_loss and _fields(result).get("loss") is None:
            raise ValueError(
                "with `loss_only=True`, a call that trains must return a `loss` field, which this "
                f"`{type(result).__name__}` lacks. Pass the labels, or evaluate under `torch.no_grad()`"
            )
        if is_training and len(utils.graph_break_reasons) > breaks:
            warnings.warn(
                "the graph breaks, so `loss_only` cannot keep the other results from being computed. "
                "`fusecut.explain` shows where",
                stacklevel=2,
            )
        return result

    run.stands_for = compiled  # type: ignore[attr-defined]
    return run


def fewer_breaks() -> dict[str, Any]:
    """After any break, the model's `forward` returns its logits from a graph of its own."""
    allow_ignored_logging_functions()
    once = {getattr(logging.Logger, "warning_once", None)} - {None}  # transformers adds this method
    return {
        "ignore_logging_functions": config.ignore_logging_functions | once,
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    }
