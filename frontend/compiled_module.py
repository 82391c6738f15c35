"""A compiled module whose names, signature and checkpoints are those of the plain one."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch._dynamo import trace_rules
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.utils._named_member_accessor import swap_tensor

from fusecut.frontend import loss_only
from fusecut.frontend.torch_api import patches

_WRAPPED = "_orig_mod."
_codes: WeakKeyDictionary[type, CodeType] = WeakKeyDictionary()


def _inlining(module: Any) -> Callable[..., Any]:
    """A frame in which Dynamo traces one of PyTorch's own modules.

    PyTorch has one such frame for all kinds, so that after an `nn.LSTM`, which it gives up on, it skips every other.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)

    forward.__code__ = _codes.setdefault(type(module), forward.__code__.replace())
    return wraps(module.forward, assigned=(), updated=())(forward)


class CompiledModule(OptimizedModule):
    """`torch.compile`'s wrapper without the `_orig_mod.` that it puts in every key. It still loads such keys."""

    @classmethod
    def around(cls, module: Any, context: Any) -> CompiledModule:
        return _subclass_for(cls, type(_presented(module)))(module, context)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        kind = LossOnlyModule if isinstance(self, LossOnlyModule) else CompiledModule
        return kind.around, (self._orig_mod, self.dynamo_ctx)

    def _get_name(self) -> str:
        return _presented(self._orig_mod)._get_name()

    def _initialize(self) -> None:
        self._compile_forward()
        _copy_signature(_presented(self._orig_mod).forward, self.forward)

    def _compile_forward(self) -> None:
        super()._initialize()
        module = self._orig_mod
        if (
            isinstance(module.forward, MethodType)
            and trace_rules.check(module.forward)
            and "_forward" not in vars(self)
        ):
            self.forward = self.dynamo_ctx(_inlining(module))

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        """The wrapper has the name of what it wraps. The names of parameters and buffers follow from these."""
        patches.translate_checkpoint_names(_with_wrappers)
        memo = set() if memo is None else memo
        if self not in memo:
            memo.update([self] * remove_duplicate)
            yield prefix, self
            yield from self._orig_mod.named_modules(memo, prefix, remove_duplicate)

    def __setattr__(self, name: str, value: Any) -> None:
        """Only `torch.func.functional_call` may put a plain tensor in the place of a parameter."""
        if sys._getframe(1).f_code is swap_tensor.__code__ and name in self._orig_mod._parameters:
            self._orig_mod._parameters[name] = value
        else:
            super().__setattr__(name, value)

    @property
    def generate(self) -> Callable[..., Any]:
        """transformers' loop calls the plain module, which is compiled in place for that long."""
        generate = self._orig_mod.generate

        @wraps(generate)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for module in (each for each in self._orig_mod.modules() if hasattr(type(each), "generate")):
                    # With a static cache, `get_compiled_call` would hand the module to Inductor.
                    members = {"get_compiled_call": lambda *_, module=module: module}
                    members["_compiled_call_impl"] = self.dynamo_ctx(module._call_impl)
                    stack.enter_context(_with_members(module, members))
                return generate(*args, **kwargs)

        return compiled

    @generate.setter
    def generate(self, replacement: Callable[..., Any]) -> None:
        self._orig_mod.generate = replacement

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        patches.translate_checkpoint_names(_with_wrappers)
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(key.startswith(_WRAPPED) for key in state_dict):
            return super().load_state_dict(state_dict, *args, **kwargs)
        return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A parent module calls this, and then looks for the keys of each child under the child's name."""
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(prefix + _WRAPPED)]:
            state_dict[prefix + _WRAPPED + key.removeprefix(prefix)] = state_dict.pop(key)


class LossOnlyModule(CompiledModule):
    def _compile_forward(self) -> None:
        compiled = self.dynamo_ctx(loss_only.without_other_tensors(self._orig_mod))
        self.forward = loss_only.checked(compiled, self._orig_mod)


def _presented(module: Any) -> Any:
    """The model whose name and parameters of `forward` a wrapper shows: for one of peft's, the model inside it.

    transformers' `Trainer` reads from them which columns to keep, which are labels, and whether labels are shifted.
    """
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


@cache
def _subclass_for(kind: type, presented: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    _copy_signature(inspect.getattr_static(presented, "forward"), forward)
    return type(f"Compiled{presented.__name__}", (kind,), {"forward": forward})


def _copy_signature(source: Any, function: Any) -> None:
    if isinstance(source, FunctionType | MethodType) and isinstance(function, FunctionType):
        function.__signature__ = inspect.signature(source)  # type: ignore[attr-defined]


def _with_wrappers(module: Any, name: str) -> str:
    """The name as under `torch.compile`, which is how PyTorch's distributed checkpoints must get it."""
    path = ""
    for part in name.split("."):
        while part and isinstance(module, CompiledModule) and f"{part}." != _WRAPPED:
            module, path = module._orig_mod, path + _WRAPPED
        module, path = getattr(module, part, None), f"{path}{part}."
    return path[:-1]


@contextmanager
def _with_members(module: Any, members: Mapping[str, Any]) -> Iterator[None]:
    """Those that the module has already stay."""
    added = {name: member for name, member in members.items() if vars(module).get(name) is None}
    vars(module).update(added)
    try:
        yield
    finally:
        for name in added:
            vars(module).pop(name, None)
