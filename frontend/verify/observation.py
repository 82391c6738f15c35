"""Runs one call and its backward, and notes everything that a caller could see of it."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fusecut.frontend.trial.snapshot import Snapshot

OUTPUT, GRADIENT, WRITE, ERROR = "output", "gradient", "write", "error"


class Scenario(NamedTuple):
    seed: int
    # Whether only the outputs that a training step would use get a gradient: the scalars, or else the first.
    is_partial: bool


class Seen(NamedTuple):
    """A tensor in host memory with the description that it had, or a plain value such as None."""

    value: Any
    description: tuple = ()


@dataclass
class Observation:
    # By kind and name.
    seen: dict[tuple[str, str], Seen] = field(default_factory=dict)
    is_random: bool = False


@dataclass
class Call:
    """A function's arguments. It always starts from what `state` holds."""

    args: list[Any]
    kwargs: dict[str, Any]
    state: Snapshot

    def observe(self, run: Callable[..., Any], scenario: Scenario, prepare: Callable[[], Any] = tuple) -> Observation:
        self.state.start_run()
        prepare()
        generators = _seed(scenario.seed)
        before = [generator.get_state() for generator in generators]
        outputs = dict(_named(OUTPUT, run(*self.args, **self.kwargs)))

        found = Observation({(OUTPUT, name): _seen(value, with_layout=True) for name, value in outputs.items()})
        after = [generator.get_state() for generator in generators]
        found.is_random = not all(map(torch.equal, before, after))
        if found.is_random:
            found.seen[WRITE, "the state of the random generators"] = _seen(torch.cat(after))
        for each in self.state.named():
            found.seen[WRITE, str(each.name)] = _seen(each.now, unless=each.before)
            if each.leaf.is_leaf and each.leaf.requires_grad:
                found.seen[WRITE, f"{each.name}.grad"] = _seen(each.leaf.grad)
        found.seen.update({(WRITE, name): _seen(tensor) for name, tensor in self.state.rebound()})
        self._backward([each for each in outputs.values() if getattr(each, "grad_fn", None)], scenario, found)
        return found

    def _backward(self, roots: list[Tensor], scenario: Scenario, found: Observation) -> None:
        if scenario.is_partial:
            roots = [root for root in roots if root.dim() == 0] or roots[:1]
        leaves = {each.name: each.leaf for each in self.state.named() if each.leaf.is_leaf and each.leaf.requires_grad}
        for leaf in leaves.values():
            leaf.grad = None
        generator = torch.Generator().manual_seed(scenario.seed)
        self.state.backward(roots, [_tangent(root, generator) for root in roots])
        found.seen.update({(GRADIENT, str(name)): _seen(leaf.grad) for name, leaf in leaves.items()})


def _seed(seed: int) -> list[torch.Generator]:
    """`torch.manual_seed` would also leave a seed waiting for a GPU that is not in use yet."""
    random.seed(seed)
    numpy.random.seed(seed)
    return [generator.manual_seed(seed) for generator in (torch.default_generator, *torch.cuda.default_generators)]


def _tangent(root: Tensor, generator: torch.Generator) -> Tensor:
    """Values that every dtype holds exactly."""
    if root.dim() == 0:
        return torch.ones_like(root)
    return (torch.randint(-8, 9, root.shape, generator=generator, dtype=torch.int8, device="cpu") / 8).to(root)


def _named(name: str, thing: Any, above: frozenset[int] = frozenset()) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values inside containers and objects, each with the expression that leads to it."""
    if thing is None or isinstance(thing, Tensor | bool | int | float | str):
        yield name, thing
    elif id(thing) not in above and not _is_code(thing) and not isinstance(thing, torch.nn.Module):
        if isinstance(thing, Mapping):
            inside = [(f"{name}[{key!r}]", value) for key, value in thing.items()]
        elif isinstance(thing, tuple | list):
            inside = [(f"{name}[{number}]", value) for number, value in enumerate(thing)]
        else:
            inside = [(f"{name}.{key}", value) for key, value in getattr(thing, "__dict__", {}).items()]
        for inner_name, value in inside:
            yield from _named(inner_name, value, above | {id(thing)})


def _is_code(thing: Any) -> bool:
    return inspect.isroutine(thing) or inspect.isclass(thing) or inspect.ismodule(thing)


def _seen(value: Any, with_layout: bool = False, unless: Tensor | None = None) -> Seen:
    """If the tensor equals `unless`, that copy is used, so that an unwritten model is not held once for each run."""
    if not isinstance(value, Tensor):
        return Seen(value)
    if torch.nn.parameter.is_lazy(value) or value.is_meta:
        return Seen(None)
    description: tuple = (("shape", list(value.shape)), ("dtype", value.dtype))
    if with_layout and value.layout == torch.strided and value.numel():
        strides = [stride for size, stride in zip(value.shape, value.stride()) if size > 1]
        description += (("strides", strides), ("requires_grad", value.requires_grad))
    copy = value.detach().to_dense().to("cpu", copy=True)
    is_unchanged = unless is not None and unless.shape == copy.shape and torch.equal(copy, unless)
    return Seen(unless if is_unchanged else copy, description)
