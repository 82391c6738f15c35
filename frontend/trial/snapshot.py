"""A copy of all the state that a call can reach. Each run starts from it, and the caller gets it back.

The objects themselves stay, since reducers, weak references and tables by `id` would still lead to them from clones.
The elements of tensors are copied to host memory, as a second model may not fit on the device.
"""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, fx
from torch.nn.parameter import is_lazy

from fusecut.frontend.torch_api.dynamo import is_from_global_source
from fusecut.frontend.torch_api.tensors import (
    DisableTorchFunctionSubclass,
    get_sequence_nr,
    is_fake,
    unsafe_set_version_counter,
    unset_fake_temporarily,
)
from fusecut.frontend.trial.places import Contents, Place, walk
from fusecut.runtime.torch_api import DisableAutocast


class Kept:
    """One tensor. If it has a history, runs get a stand-in, or their backward would use up the caller's graph."""

    def __init__(self, tensor: Tensor, name: str | None) -> None:
        self.tensor = self.now = self.leaf = tensor
        self.name, self.kind, self.data = name, type(tensor), _plain_data(tensor)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.grad = tensor.grad if tensor.is_leaf else None
        self.version = None if is_lazy(tensor) or tensor.is_inference() else tensor._version
        self.hooks = {key: dict(getattr(tensor, key) or {}) for key in _HOOKS if not is_lazy(tensor)}
        self.elements = self.data[tuple(slice(1 if stride == 0 else None) for stride in self.data.stride())]
        self.before = self.elements.to("cpu", copy=True)

    def restore(self) -> None:
        tensor = self.tensor
        if self.is_leaf and not tensor.is_leaf and not tensor._is_view():
            tensor.detach_()
        if _placement(_plain_data(tensor)) != _placement(self.data):
            tensor.data = self.data
        if type(tensor) is not self.kind:  # a lazy parameter
            tensor.__class__ = self.kind
        if not torch.equal(self.elements.cpu(), self.before):
            with torch.inference_mode():
                self.elements.copy_(self.before)
        if self.version is not None:
            unsafe_set_version_counter((tensor,), (self.version,))
        if self.is_leaf and tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self.requires_grad, self.grad
        for key, hooks in self.hooks.items():
            if (now := getattr(tensor, key)) is not None and now != hooks:
                now.clear()
                now.update(hooks)

    def cut(self) -> None:
        self.leaf = self.data.data.requires_grad_()
        with torch.enable_grad():
            self.now = _Writable.apply(self.leaf)


_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Writable(torch.autograd.Function):
    """The same memory, in a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _plain_data(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):
        with DisableTorchFunctionSubclass():
            return tensor.data
    return tensor.data


def _placement(tensor: Tensor) -> tuple:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _has_elements(tensor: Tensor) -> bool:
    if is_lazy(tensor):
        return True
    if is_fake(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.numel() or tensor.untyped_storage().nbytes() > 0  # FSDP frees the storage of gathered weights


def _rewinding(thing: Any) -> Callable[[], Any] | None:
    """For the objects whose state is in no place of theirs."""
    if isinstance(thing, torch.Generator):
        return partial(thing.set_state, thing.get_state())
    if isinstance(thing, numpy.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    if isinstance(thing, numpy.random.RandomState):
        return partial(thing.set_state, thing.get_state(legacy=False))
    if type(thing) is random.Random:
        return partial(thing.setstate, thing.getstate())
    if type(thing) is numpy.ndarray and thing.flags.writeable:
        return partial(numpy.copyto, thing, thing.copy())
    return None


_GLOBAL = re.compile(r"^G\['(?:__import_)?(\w+)'\]|\._(?:modules|parameters|buffers)\['(\w+)'\]")


def _as_written(match: re.Match[str]) -> str:
    return match[1].replace("_dot_", ".") if match[1] else f".{match[2]}"


class Snapshot:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self.first_node = get_sequence_nr()
        self.kept: dict[int, Kept] = {}
        self.names: dict[int, str] = {}
        # The tensor at the end of each way.
        self.ways: dict[str, Tensor] = {}
        self.places: list[tuple[Place, Contents]] = []
        self.rewinds: list[Callable[[], Any]] = []
        for name, thing, places in walk(roots, self.names):
            self.places += [(place, place.read()) for place in places if place.write]
            self.rewinds += filter(None, [_rewinding(thing)])
            if isinstance(thing, Tensor):
                self.ways.setdefault(name, thing)
                self.keep(thing, name)

    def keep(self, tensor: Tensor, name: str | None = None) -> None:
        """A tensor without a name is found late, and may have been made by the call. It is only restored."""
        if id(tensor) not in self.kept and _has_elements(tensor):
            with unset_fake_temporarily():
                self.kept[id(tensor)] = kept = Kept(tensor, name)
            self.names.update({id(tensor): name} if name else {})
            if kept.grad is not None:
                self.keep(kept.grad)

    def keep_inputs(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        """Dynamo finds tensors that the walk does not, in the globals of libraries."""
        for node, each in zip(gm.graph.find_nodes(op="placeholder"), inputs):
            source = getattr(node.meta.get("grapharg"), "source", None) or getattr(node, "_dynamo_source", None)
            if isinstance(each, Tensor) and each.is_leaf:
                is_lasting = source is not None and is_from_global_source(source)
                self.keep(each, _GLOBAL.sub(_as_written, source.name) if source and is_lasting else None)

    def backward(self, roots: Sequence[Tensor], tangents: Sequence[Tensor]) -> None:
        """If it runs on into a graph of the caller's after all, that is retained."""
        nodes, stack = set(), [root.grad_fn for root in roots]
        while stack:
            if (node := stack.pop()) is not None and node not in nodes:
                nodes.add(node)
                stack += [following for following, _ in node.next_functions]
        own = {id(each.leaf) for each in self.kept.values()}
        for node in nodes:
            if hasattr(node, "variable") and id(node.variable) not in own:
                self.keep(node.variable)
        is_shared = any(node._sequence_nr() < self.first_node for node in nodes)
        with DisableAutocast():  # a training loop calls backward outside autocast
            torch.autograd.backward(roots, tangents, retain_graph=is_shared)

    def named(self) -> list[Kept]:
        return [each for each in self.kept.values() if each.name]

    def rebound(self) -> Iterator[tuple[str, Tensor | None]]:
        """What the last run has put in the place of a tensor, or in a new place."""
        found = {name: thing for name, thing, _ in walk(self.roots, self.names) if isinstance(thing, Tensor)}
        for name in {**self.ways, **found}:
            if found.get(name) is not self._for_a_run(self.ways.get(name)):
                yield name, found.get(name)

    def start_run(self) -> None:
        self._restore_values()
        for each in self.named():
            if not each.is_leaf:
                each.cut()
        self._fill(self._for_a_run)

    def restore(self) -> None:
        self._restore_values()
        self._fill(lambda value: value)

    def _restore_values(self) -> None:
        for restore in (*(each.restore for each in reversed(self.kept.values())), *self.rewinds):
            restore()

    def _for_a_run(self, value: Any) -> Any:
        if kept := self.kept.get(id(value)):
            return kept.now
        if issubclass(kind := type(value), tuple):
            items = list(map(self._for_a_run, value))
            return value if _are_the_same(items, value) else getattr(kind, "_make", kind)(items)
        if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"):
            with suppress(TypeError):  # a generator
                return copy.copy(value)
        return value

    def _fill(self, convert: Callable[[Any], Any]) -> None:
        for place, contents in self.places:
            wanted, now = {key: convert(value) for key, value in contents.items()}, place.read()
            is_kept = list(map(hash, now)) == list(map(hash, wanted)) and _are_the_same(now.values(), wanted.values())
            if place.write and not is_kept:
                place.write(wanted)


def _are_the_same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second))


@contextmanager
def restoring(fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Iterator[Snapshot]:
    """`start_run` puts the stand-ins into `args` and `kwargs`."""
    with ExitStack() as undo:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(devices=list(gpus)))
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback((state := Snapshot({"": fn, "args": args, "kwargs": kwargs})).restore)
        yield state
