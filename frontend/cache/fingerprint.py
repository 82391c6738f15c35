"""Hashes a graph whose trace follows from the graph alone, because it runs only PyTorch's and fusecut's code.

That code is named, since its versions are in the key. Any other may read anything, so it raises `Unseen`.
"""

from __future__ import annotations

import enum
import hashlib
import operator
import sys
import types
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._functorch import predispatch

from fusecut.frontend.errors import Unseen

_VERSIONED = frozenset(["torch", "fusecut", "builtins", "math", "operator", "_operator", "typing", "typing_extensions"])
_VERSIONED_OPS = ("aten", "prims", "fusecut", "profiler")
# All that these do is in their operands. Others look functions up in tables of the process.
_HIGHER_ORDER_OPS = frozenset(
    "tag_activation_checkpoint autograd_function_apply invoke_subgraph cond while_loop flex_attention wrap".split()  # noqa: SIM905
)
_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_LITERALS_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
# The dispatch keys whose kernels run while a graph is traced.
_TRACED_KEYS = ("Autograd", "Autocast", "CompositeImplicit", "Functionalize", "FuncTorchBatched")


def _is_versioned(module: str | None) -> bool:
    """What `torch.distributed` does depends on the rank and the size of a group."""
    return (module or "").partition(".")[0] in _VERSIONED and not (module or "").startswith("torch.distributed")


def check_pytorch_is_unpatched() -> None:
    """PyTorch's own functions and ops would run a replacement of what they call."""
    for owner in (torch, torch.nn.functional, torch.Tensor):
        for name, member in vars(owner).items():
            if isinstance(member, types.FunctionType) and not _is_versioned(member.__globals__.get("__name__")):
                raise Unseen(f"`{owner.__name__}.{name}` is not PyTorch's own")
    added = torch.library._impls - getattr(predispatch.VMAP_DECOMPOSITIONS_LIB, "_op_impls", set())
    for namespace, name, key in (each.split("/") for each in added if each.startswith("aten/")):
        if key.startswith(_TRACED_KEYS):
            raise Unseen(f"`{namespace}.{name}` has a kernel that is not PyTorch's own")


class Fingerprint:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        # What has been hashed, by its id, so that a second mention is a number and a cycle ends.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._positions: dict[fx.Node, int] = {}

    def digest(self) -> str:
        return self._hash.hexdigest()

    def text(self, *parts: object) -> None:
        self._hash.update(ascii(parts).encode())

    def name(self, things: Iterable[Any]) -> None:
        """From now on each of these counts only by its position."""
        for thing in things:
            self._seen.setdefault(id(thing), (len(self._seen), thing))

    def unseen(self, thing: Any) -> None:
        name = str(thing) if isinstance(thing, torch._ops.OperatorBase) else getattr(thing, "__qualname__", None)
        raise Unseen(f"it runs `{name}`" if name else f"it holds a `{type(thing).__qualname__}`")

    def add(self, thing: Any) -> None:
        kind = type(thing)
        if kind in _LITERALS or kind in _LITERALS_OF_TORCH:
            self.text(thing)
        elif kind is fx.Node:
            if thing not in self._positions:  # a closure names it before its graph
                self.add(thing.graph.owning_module)
            self.text("node", self._positions[thing]) if thing in self._positions else self.unseen(thing)
        elif isinstance(thing, tuple | list):
            self.text(kind.__name__, len(thing))
            for item in thing:
                self.add(item)
        elif isinstance(thing, dict):
            self.add(["dict", *thing.items()])
        elif isinstance(thing, set | frozenset):
            self.add(["set", *sorted(thing, key=repr)])
        elif kind is slice:
            self.add(("slice", thing.start, thing.stop, thing.step))
        elif isinstance(thing, torch.SymInt | torch.SymFloat | torch.SymBool):
            self.text(kind.__name__, str(thing.node.expr), thing.node.hint)
        elif isinstance(thing, enum.Enum) or hasattr(kind, "__entries"):  # the second are pybind11's
            self.add((kind.__qualname__, thing.name, thing.value))
        elif id(thing) in self._seen:
            self.text("again", self._seen[id(thing)][0])
        else:
            self._seen[id(thing)] = len(self._seen), thing
            self._object(thing)

    def _object(self, thing: Any) -> None:
        if isinstance(thing, fx.GraphModule):
            self._graph(thing)
        elif isinstance(thing, torch._ops.OpOverload) and thing.namespace in _VERSIONED_OPS:
            self.text(str(thing))
        elif isinstance(thing, torch._ops.OpOverloadPacket):
            self.add(["packet", *(getattr(thing, name) for name in sorted(thing.overloads()))])
        elif isinstance(thing, torch._ops.HigherOrderOperator) and thing.name() in _HIGHER_ORDER_OPS:
            self.text(thing.name())
        elif isinstance(thing, types.FunctionType) and _is_versioned(thing.__globals__.get("__name__")):
            self._function(thing)
        elif isinstance(thing, _BUILTINS):
            self._builtin(thing)
        elif isinstance(thing, type) and _is_versioned(thing.__module__):
            self.text(thing.__module__, thing.__qualname__)
        elif isinstance(thing, partial):
            self.add(("partial", thing.func, thing.args, thing.keywords))
        elif isinstance(thing, types.MethodType | staticmethod | classmethod):
            self.add((type(thing), thing.__func__, getattr(thing, "__self__", None)))
        else:
            self.unseen(thing)

    def _graph(self, gm: fx.GraphModule) -> None:
        self.add(gm.meta.get("_checkpoint_context_fn"))
        for position, node in enumerate(gm.graph.nodes):
            self._positions[node] = position
            self.text(node.op, node.stack_trace)
            if node.op in ("get_attr", "call_module"):
                self.add(operator.attrgetter(node.target)(gm))
            elif node.op != "placeholder":
                self.add(node.target)
            self.add((node.args, node.kwargs, node.meta.get("custom"), node.meta.get("recompute")))

    def _builtin(self, function: Any) -> None:
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        module = getattr(function, "__module__", None)
        if module is not None and not _is_versioned(module):
            self.unseen(function)
        self.add((module or owner, function.__qualname__))

    def _function(self, function: types.FunctionType) -> None:
        """One that its module does not have under its name may be a wrapper, or hold what it works on."""
        code = function.__code__
        self.text(function.__globals__["__name__"], code.co_qualname, code.co_firstlineno, function.__name__)
        home = sys.modules.get(function.__module__) if _is_versioned(function.__module__) else None
        if getattr(home, function.__name__, None) is not function:
            held = [cell.cell_contents for cell in function.__closure__ or ()]
            self.add((held, function.__defaults__, function.__kwdefaults__))
