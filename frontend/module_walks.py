"""`named_modules`, `named_parameters` and `train` with PyTorch's results, in less time.

transformers' `Trainer` walks a model five times in each step, while the GPU is idle, and adapters give a model of 16
layers over a thousand modules. Nothing is remembered between walks, and a module that has its own method is asked.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

_PYTORCHS = vars(nn.modules.module)


def inherits(module: nn.Module, *names: str) -> bool:
    """Whether its class has these methods as PyTorch defines them."""
    return all(getattr(getattr(type(module), name, None), "__globals__", None) is _PYTORCHS for name in names)


def named_modules(
    root: nn.Module, /, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    return _walk(root, set() if memo is None else memo, prefix, remove_duplicate, gives_all=True)


def named_parameters(
    root: nn.Module, /, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Parameter]]:
    """It tells them apart by identity, as a tensor's hash is a call of Python."""
    seen: dict[int, nn.Parameter] = {}
    for path, module in _walk(root, set(), prefix, remove_duplicate, gives_all=False) if recurse else [(prefix, root)]:
        for name, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                if remove_duplicate:
                    seen[id(parameter)] = parameter
                yield f"{path}.{name}" if path else name, parameter


def _walk(
    root: nn.Module, memo: set[nn.Module], prefix: str, remove_duplicate: bool, gives_all: bool
) -> Iterator[tuple[str, nn.Module]]:
    """One generator, where PyTorch passes each module up through one for each of its ancestors.

    Unless it `gives_all`, it may pass over the modules that have no parameters.
    """
    if root in memo:
        return
    if remove_duplicate:
        memo.add(root)
    yield prefix, root
    stack, usual = [(prefix and prefix + ".", iter(root._modules.items()))], set[type]()
    while stack:
        stem, children = stack[-1]
        for name, module in children:
            if module is None:
                continue
            attributes, is_usual = module.__dict__, type(module) in usual
            if not is_usual and (is_usual := inherits(module, "named_modules", "__setattr__")):
                usual.add(type(module))
            if not is_usual or "named_modules" in attributes:
                yield from module.named_modules(memo, stem + name, remove_duplicate)
            elif ((wanted := gives_all or attributes["_parameters"]) or attributes["_modules"]) and module not in memo:
                if remove_duplicate:
                    memo.add(module)
                if wanted:
                    yield stem + name, module
                if inner := attributes["_modules"]:
                    stack.append((f"{stem}{name}.", iter(inner.items())))
                    break
        else:
            stack.pop()


@contextmanager
def training_quickly(parent: nn.Module) -> Iterator[None]:
    """Run the `train` of `parent` in the block, whatever that does. Meanwhile its children have the quick one."""
    usual, lent = set[type](), []
    for child in parent._modules.values():
        if isinstance(child, nn.Module) and "train" not in (attributes := child.__dict__):
            attributes["train"] = method = partial(_train, usual, child)
            lent.append((attributes, method))
    try:
        yield
    finally:
        for attributes, method in lent:
            if attributes.get("train") is method:
                del attributes["train"]


def _train(usual: set[type], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type(args[0]) is bool and not kwargs and _sets_mode(usual, module, args[0]):
        return module
    with training_quickly(module):
        return type(module).train(module, *args, **kwargs)


def _sets_mode(usual: set[type], module: nn.Module, mode: bool) -> bool:
    """Does nothing, and returns False, for a module that has a way of its own. `usual` are the classes without one."""
    if (kind := type(module)) not in usual:
        if hasattr(kind, "training") or not inherits(module, "train", "__setattr__", "children", "named_children"):
            return False
        usual.add(kind)
    attributes = module.__dict__
    if "children" in attributes or "named_children" in attributes:
        return False
    attributes["training"] = mode
    if children := module._modules:
        for child in dict.fromkeys(children.values()):
            if child is None:
                continue
            if "train" in child.__dict__:
                child.train(mode)
            elif not _sets_mode(usual, child, mode):
                _train(usual, child, mode)
    return True
