"""Finds the places where a call can keep state: items, attributes, closures and globals, with the user's names."""

from __future__ import annotations

import argparse
import inspect
import sys
import types
import weakref
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Contents = dict[Any, Any]

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
_OUTSIDE = frozenset(["threading", "_thread", "queue", "_queue", "multiprocessing", "socket", "_io"])
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
_MEMBERS = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True)
class Place:
    # With its keys as attributes, or else as items.
    owner: str
    is_dotted: bool
    read: Callable[[], Contents]
    write: Callable[[Contents], Any] | None = None


def walk(roots: Mapping[str, Any], keys: Mapping[int, str]) -> Iterator[tuple[str, Any, list[Place]]]:
    """Each object that `roots` lead to, with its name and places. A tensor comes once for each way to it.

    Modules go first, so that a weight has the name that its model gives it. `keys` names the tensors that key a dict.
    """
    queue, seen = deque(roots.items()), {}
    trusted = [inspect.unwrap(root) for root in roots.values() if inspect.isfunction(root)]
    while queue:
        name, thing = queue.popleft()
        if id(thing) in seen:
            continue
        if isinstance(thing, Tensor):
            yield name, thing, []
            continue
        seen[id(thing)] = thing
        yield name, thing, (places := list(_places(name, thing, any(thing is each for each in trusted))))
        inside = [
            (_name(place, key, keys), value)
            for place in places
            for key, value in place.read().items()
            if type(value) not in _ATOMS
        ]
        queue.extendleft(reversed([each for each in inside if _goes_first(*each)]))
        queue.extend(each for each in inside if not _goes_first(*each))


def _goes_first(name: str, thing: Any) -> bool:
    return issubclass(type(thing), nn.Module | Tensor) or name.endswith(_MEMBERS)


def _name(place: Place, key: Any, keys: Mapping[int, str]) -> str:
    if (parts := place.owner.rpartition("."))[2] in _MEMBERS:
        return f"{parts[0]}.{key}".removeprefix(".")
    if not place.is_dotted:
        shown = repr(key) if type(key) in _ATOMS else keys.get(id(key), type(key).__name__)
        return key if place.owner == "kwargs" else f"{place.owner}[{shown}]"
    is_hidden = key in ("_orig_mod", "__self__", "__func__", "")
    return place.owner if is_hidden else f"{place.owner}.{key}".removeprefix(".")


def _places(name: str, thing: Any, is_trusted: bool) -> Iterator[Place]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield Place(
            name,
            False,
            lambda: dict((OrderedDict if issubclass(kind, OrderedDict) else dict).items(thing)),
            partial(_refill, thing),
        )
    elif issubclass(kind, list | set | deque | tuple):
        yield Place(
            name, False, lambda: dict(enumerate(thing)), None if issubclass(kind, tuple) else partial(_refill, thing)
        )
    if kind is types.FunctionType:
        yield from _places_of_function(name, thing, is_trusted or _is_users(thing.__module__))
    elif kind is types.MethodType or kind is types.BuiltinFunctionType or kind in (staticmethod, classmethod):
        yield _attributes(name, thing, ("__self__", "__func__"), is_fixed=True)
    elif kind is partial:
        yield _attributes(name, thing, ("func", "args", "keywords"), is_fixed=True)
    elif kind is property:
        yield _attributes(name, thing, ("fget", "fset"), is_fixed=True)
    elif kind is weakref.ref:
        yield Place(name, True, lambda: {"": thing()})
    elif issubclass(kind, type):
        if _is_users(thing.__module__):
            yield _attributes(thing.__name__, thing, [key for key in vars(thing) if not _is_special(thing, key)])
            yield Place(name, True, lambda: {each.__name__: each for each in thing.__bases__})
    elif _has_own_state(thing):
        yield from _places_of_object(name, thing)


def _is_special(owner: type, key: str) -> bool:
    return key.startswith("__") and not inspect.isfunction(vars(owner)[key])


def _places_of_object(name: str, thing: Any) -> Iterator[Place]:
    if type(own := getattr(thing, "__dict__", None)) is dict:
        yield Place(name, True, own.copy, partial(_refill, own))
    slots = [key for base in type(thing).__mro__ if "__slots__" in vars(base) for key in vars(base)]
    slots = [key for key in slots if inspect.ismemberdescriptor(inspect.getattr_static(thing, key))]
    yield _attributes(name, thing, ["__class__", *slots])


def _places_of_function(name: str, function: Any, is_users: bool) -> Iterator[Place]:
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield Place("", True, partial(_read_cell, key, cell), partial(_write_cell, key, cell) if is_users else None)
    if not is_users:
        return
    names = list(dict.fromkeys(_names_in(function.__code__)))
    yield _variables("", function.__globals__, names)
    for key, module in ((key, function.__globals__.get(key)) for key in names):
        if inspect.ismodule(module) and _is_users(module.__name__):
            yield _variables(key, vars(module), names)
    yield Place(name or function.__name__, True, vars(function).copy, partial(_refill, vars(function)))
    yield _attributes(name or function.__name__, function, ("__defaults__", "__kwdefaults__"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _is_users(module: str | None) -> bool:
    """A library's globals and classes hold its caches and registries, which must not be set back."""
    package = (module or "").partition(".")[0]
    file = vars(sys.modules[module]).get("__file__") if module in sys.modules else None
    return package not in (*sys.stdlib_module_names, "torch", "fusecut") and "-packages" not in (file or "")


def _has_own_state(thing: Any) -> bool:
    """Not so what a compiler keeps, or what is in step with a thread, a file or an iterator that cannot go back."""
    module = str(type(thing).__module__)
    if isinstance(thing, (nn.Module, *_RECORDS)) or (_is_users(module) and not isinstance(thing, _DATA)):
        return True
    if module.partition(".")[0] in (*sys.stdlib_module_names, "fusecut", "numpy") or module.startswith("torch._"):
        return False
    held = {type(each).__module__.partition(".")[0] for each in getattr(thing, "__dict__", {}).values()}
    return not isinstance(thing, (Iterator, *_DATA)) and not held & _OUTSIDE


def _refill(container: Any, contents: Contents) -> None:
    if isinstance(container, dict):  # a subclass may refuse, or do more
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents.values())


def _variables(owner: str, namespace: dict[str, Any], names: list[str]) -> Place:
    def write(contents: Contents) -> None:
        for key in set(names) - set(contents):
            namespace.pop(key, None)
        namespace.update(contents)

    return Place(owner, True, lambda: {key: namespace[key] for key in names if key in namespace}, write)


def _attributes(name: str, thing: Any, keys: Any, is_fixed: bool = False) -> Place:
    base: Any = type if issubclass(type(thing), type) else object

    def read() -> Contents:
        found = {}
        for key in keys:
            with suppress(AttributeError, KeyError):
                found[key] = vars(thing)[key] if base is type else object.__getattribute__(thing, key)
        return found

    def write(contents: Contents) -> None:
        now = read()
        for key in now.keys() - contents.keys():
            base.__delattr__(thing, key)
        for key in (key for key, value in contents.items() if now.get(key, now) is not value):
            base.__setattr__(thing, key, contents[key])

    return Place(name, True, read, None if is_fixed else write)


def _read_cell(key: str, cell: Any) -> Contents:
    with suppress(ValueError):  # it is empty
        return {key: cell.cell_contents}
    return {}


def _write_cell(key: str, cell: Any, contents: Contents) -> None:
    if contents:
        cell.cell_contents = contents[key]
    else:
        del cell.cell_contents
