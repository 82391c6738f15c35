"""Writes and reads entries of the graph cache. An entry is a pickle, so loading it runs code."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import fx

from fusecut.dialects.ir.graph import overload_named
from fusecut.frontend.errors import NotCached
from fusecut.frontend.torch_api.tensors import FakeTensor, HigherOrderOperator, OpOverload, unset_fake_temporarily
from fusecut.runtime import cache as disk

_OF_ONE_PROCESS = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, fx.GraphModule, torch.ScriptObject)


def _higher_order_op(name: str) -> Any:
    return getattr(torch.ops.higher_order, name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload):
            return overload_named, (str(thing),)
        if isinstance(thing, HigherOrderOperator):
            return _higher_order_op, (thing.name(),)
        if isinstance(thing, _OF_ONE_PROCESS):
            raise NotCached(f"its program holds a `{type(thing).__qualname__}`, which cannot be stored")
        return NotImplemented


def write(key: str, entry: Any) -> None:
    """Raises NotCached."""
    file = io.BytesIO()
    try:
        with unset_fake_temporarily():
            _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(entry)
    except (pickle.PicklingError, AttributeError, TypeError) as error:  # a local function gives the second
        raise NotCached(f"its program cannot be stored: {error}") from None
    if file.tell() > disk.MAX_BYTES // 16:
        raise NotCached("it would take more than a sixteenth of the cache")
    if not disk.write(key, file.getvalue()):
        raise NotCached("the cache cannot be written")


def read(key: str) -> Any:
    """None if there is no such entry, or it is damaged, or it names an op or a function that this process lacks."""
    if (content := disk.read(key)) is None:
        return None
    try:
        with unset_fake_temporarily():
            return pickle.loads(content)
    except (AttributeError, ImportError):
        return None
