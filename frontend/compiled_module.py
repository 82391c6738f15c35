"""A compiled module is a twin of the plain one: it has the same attributes, and a subclass of its class.

So libraries treat it as they treat the plain module, and its own methods, such as `generate` or a `training_step`, run
as they are. Calls are compiled: its own, and those of each inner model that is reached through it, which is a twin too.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, wraps
from types import CodeType, MethodType, new_class
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusecut.frontend import embedding_hooks, loss_only, module_walks
from fusecut.frontend.backend import backend
from fusecut.frontend.idle_models import Watch
from fusecut.frontend.torch_api.dynamo import OptimizedModule, config, trace_rules

# All models of transformers share one function, and `generate` alone needs more than the 8 graphs that Dynamo allows.
RECOMPILE_LIMIT = 64
_HAS_OWN_LIMITS = "recompile_limit" in inspect.signature(torch.compile).parameters
_WRAPPED = "_orig_mod."
# Among the attributes of a module that was assigned a `forward` through its twin, and of the modules around it.
_ASSIGNED = "_runs_an_assigned_forward"
_codes: WeakKeyDictionary[type, CodeType] = WeakKeyDictionary()


@dataclass(frozen=True)
class Settings:
    options: Mapping[str, Any]
    for_dynamo: Mapping[str, Any]
    is_loss_only: bool

    def compile(self, fn: Any, limit: int = 0) -> Any:
        """`limit` is the least number of graphs that Dynamo may make of one function, unless the user has set one."""
        given = {"recompile_limit": max(limit, config.recompile_limit)} if limit and _HAS_OWN_LIMITS else {}
        # Dynamo compares a backend's options before it reuses compiled code.
        compile_ = torch.compile(backend=backend, options=dict(self.options) or None, **{**given, **self.for_dynamo})
        return (
            loss_only.checked(compile_(loss_only.without_other_tensors(fn)), fn) if self.is_loss_only else compile_(fn)
        )


@dataclass
class _State:
    plain: nn.Module
    settings: Settings
    watch: Watch
    # The modules through which it was reached.
    around: tuple[nn.Module, ...] = ()
    inner: dict[str, nn.Module] = field(default_factory=dict)
    # A method for each `forward` that the plain module has had as an attribute, and the compiled form of each method.
    methods: dict[Any, Callable[..., Any]] = field(default_factory=dict)
    forwards: dict[Any, Callable[..., Any]] = field(default_factory=dict)

    def run(self, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.watch.stop()
        for embedding in self.embeddings:
            embedding_hooks.tidy(embedding, self.plain)
        if _HAS_OWN_LIMITS or not hasattr(self.plain, "generate"):
            return compiled(*args, **kwargs)
        with config.patch(recompile_limit=max(config.recompile_limit, RECOMPILE_LIMIT)):
            return compiled(*args, **kwargs)

    @cached_property
    def embeddings(self) -> list[nn.Embedding]:
        return [module for module in self.plain.modules() if isinstance(module, nn.Embedding)]

    @cached_property
    def call(self) -> Callable[..., Any]:
        is_skipped = isinstance(self.plain.forward, MethodType) and trace_rules.check(self.plain.forward)
        needs_a_frame = is_skipped and not self.settings.is_loss_only and not _is_lazy(self.plain)
        return self.settings.compile(
            _inlining(self.plain, self.plain) if needs_a_frame else self.plain, RECOMPILE_LIMIT
        )

    def forward(self, function: Any) -> Callable[..., Any]:
        if function not in self.forwards:
            bound = MethodType(function, self.plain)
            needs_a_frame = trace_rules.check(bound) and not self.settings.is_loss_only
            fn = _inlining(bound, self.plain) if needs_a_frame else bound
            self.forwards[function] = self.settings.compile(fn, RECOMPILE_LIMIT)
        return self.forwards[function]


def watched(compiled: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """For a `forward` that is compiled on its own, which a trainer may pass by."""
    watch = Watch(model)

    @wraps(compiled, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            watch.stop()
        return compiled(*args, **kwargs)

    forward.stands_for = getattr(compiled, "stands_for", compiled)  # type: ignore[attr-defined]
    return forward


def _is_lazy(module: nn.Module) -> bool:
    return hasattr(module, "_initialize_hook")


def _inlining(fn: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """A frame in which Dynamo traces one of PyTorch's own modules.

    PyTorch has one such frame for all kinds, so that after an `nn.LSTM`, which it gives up on, it skips every other.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    forward.__code__ = _codes.setdefault(type(module), forward.__code__.replace())
    return forward


def twin_of(module: nn.Module, settings: Settings) -> nn.Module:
    plain = module._orig_mod if isinstance(module, CompiledModule | OptimizedModule) else module
    return _twin(_State(plain, settings, Watch(plain)))


def _twin(state: _State) -> nn.Module:
    twin: nn.Module = object.__new__(_subclass(type(state.plain)))  # type: ignore[arg-type]
    object.__setattr__(twin, "__dict__", vars(state.plain))
    object.__setattr__(twin, "_twin_state", state)
    return twin


def compiled_call(twin: CompiledModule) -> Any:
    """What `torch.compile` made of the plain module."""
    return twin._twin_state.settings.compile(twin._twin_state.plain)


class CompiledModule(nn.Module):
    """Code that Dynamo is tracing already finds the plain module's behaviour in each of these methods."""

    # Its one attribute that the plain module lacks, in a slot.
    _twin_state: _State

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(compiled)(...)` makes a plain module."""
        return next(each for each in cls.__mro__ if CompiledModule in each.__bases__).__bases__[1](*args, **kwargs)

    @property
    def _orig_mod(self) -> nn.Module:
        return self._twin_state.plain

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _ASSIGNED in self.__dict__:
            return super().__call__(*args, **kwargs)
        state = self._twin_state
        return state.run(state.call, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if is_dynamo_compiling() or not isinstance(found, nn.Module) or not _is_a_model(found):
            return found
        state = self._twin_state
        if name not in state.inner or state.inner[name]._orig_mod is not found:
            settings = replace(state.settings, is_loss_only=False)
            state.inner[name] = _twin(_State(found, settings, state.watch, (*state.around, state.plain)))
        return state.inner[name]

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not module_walks.inherits(self._orig_mod, "named_modules"):
            return super().named_modules(*args, **kwargs)
        return module_walks.named_modules(self, *args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        used = "named_parameters", "_named_members", "named_modules"
        if is_dynamo_compiling() or "named_modules" in vars(self) or not module_walks.inherits(self._orig_mod, *used):
            return super().named_parameters(*args, **kwargs)
        return module_walks.named_parameters(self, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return super().train(*args, **kwargs)
        with module_walks.training_quickly(self):
            return super().train(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """A table of modules, such as FSDP's, takes the two for one."""
        return self.__dict__ is getattr(other, "__dict__", None)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return twin_of, (self._orig_mod, self._twin_state.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return twin_of(copy.deepcopy(self._orig_mod, memo), self._twin_state.settings)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """It takes the keys of a module from `torch.compile` too."""
        for key in [key for key in state_dict if key.startswith(prefix + _WRAPPED)]:
            state_dict[prefix + key.removeprefix(prefix + _WRAPPED)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _is_a_model(module: nn.Module) -> bool:
    """A single layer, or a list of layers, is not worth a graph of its own."""
    is_compiled = isinstance(module, CompiledModule | OptimizedModule | torch.jit.ScriptModule)
    return bool(module._modules) and type(module).forward is not nn.Module.forward and not is_compiled


class _Forward:
    """A twin's `forward`. One that is assigned to it runs as it is, and so do the modules around it from then on.

    What it calls through the twin is compiled, be that the `forward` from before or an inner model.
    """

    def __init__(self, of_the_class: Callable[..., Any]) -> None:
        self.of_the_class, self.compiled = of_the_class, _compiling(of_the_class)

    def __get__(self, twin: Any, kind: type | None = None) -> Any:
        if twin is None:
            return self.of_the_class
        own = twin.__dict__.get("forward")
        if is_dynamo_compiling():
            return partial(self.of_the_class, twin) if own is None else own
        if _ASSIGNED in twin.__dict__:
            return MethodType(self.of_the_class, twin) if own is None else own
        if own is None:
            return MethodType(self.compiled, twin)
        if isinstance(own, MethodType) and own.__self__ == twin:
            return MethodType(_compiling(own.__func__), twin)
        methods = twin._twin_state.methods
        if own not in methods:
            methods[own] = _compiling(_with_self(own))
        return MethodType(methods[own], twin)

    def __set__(self, twin: Any, forward: Any) -> None:
        twin.__dict__["forward"] = forward
        for module in (*twin._twin_state.around, twin):
            module.__dict__[_ASSIGNED] = True

    def __delete__(self, twin: Any) -> None:
        del twin.__dict__["forward"]


def _with_self(forward: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    parameters = inspect.signature(forward).parameters.values()
    first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = inspect.Signature([first, *parameters])
    return method


def _compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not isinstance(self, CompiledModule):
            return function(self, *args, **kwargs)
        state = self._twin_state
        return state.run(state.forward(function), args, kwargs)

    return forward


@cache
def _subclass(plain: Any) -> type:
    members = {"forward": _Forward(plain.forward), "__module__": plain.__module__, "__doc__": plain.__doc__}
    members["__slots__"] = ("_twin_state",)
    # These two change the class of the module that they are given, or copy it.
    for name in (each for each in ("recompile", "_replicate_for_data_parallel") if hasattr(plain, each)):
        members[name] = property(lambda self, name=name: getattr(self._orig_mod, name))  # type: ignore[misc]
    if hasattr(plain, "get_compiled_call"):  # with a static cache, transformers would hand the model to Inductor
        members["get_compiled_call"] = lambda self, *settings: self
    return new_class(plain.__name__, (CompiledModule, plain), {}, lambda namespace: namespace.update(members))
