"""The calling convention: what each argument and result of `@joint`, `@forward` and `@backward` is.

    @joint(primals, tangents)                               -> outputs, gradients
    @forward(primals, RNG state)                            -> outputs, saved tensors, saved scalars
    @backward(saved scalars, saved tensors, tangents)       -> gradients

Saved objects, such as a device mesh, count as the last of the saved tensors. There is one gradient for each primal.
The host program makes the RNG state itself, so the caller does not pass it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.graph import Graph, Value

PARAMETER, INPUT, STATE, TANGENT, RNG = attr.DECLARED[attr.ROLE].choices


class Results(NamedTuple):
    outputs: list[Any]
    # The gradients of `@joint`, or all that `@forward` saves.
    rest: list[Any]
    saved_tensors: list[Value]


def role(arg: Value) -> str | None:
    return arg.attrs.get(attr.ROLE)


def tangents(function: Graph) -> list[Value]:
    return [arg for arg in function.args if role(arg) == TANGENT]


def primals(joint: Graph) -> list[Value]:
    return [arg for arg in joint.args if role(arg) != TANGENT]


def given(function: Graph) -> list[Value]:
    """The arguments that the caller passes."""
    return [arg for arg in function.args if role(arg) != RNG]


def size_positions(function: Graph) -> dict[str, int]:
    """Where among a call's arguments each symbol is."""
    return {arg.attrs[attr.SIZE]: position for position, arg in enumerate(given(function)) if attr.SIZE in arg.attrs}


def sizes_given(function: Graph, args: Sequence[Any]) -> dict[str, int]:
    """The symbols that a call binds."""
    return {arg.attrs[attr.SIZE]: size for arg, size in zip(given(function), args) if attr.SIZE in arg.attrs}


def has_backward(function: Graph) -> bool:
    """Whether the function is a joint one, or the forward half of one."""
    return attr.FORWARD_OUTPUTS in function.attrs


def results(function: Graph) -> Results:
    count = function.attrs.get(attr.FORWARD_OUTPUTS, len(function.outputs))
    rest = function.outputs[count:]
    return Results(function.outputs[:count], rest, rest[: function.attrs.get(attr.SAVED_TENSORS, 0)])


def saved_positions(forward: Graph) -> list[int]:
    """Where each of backward's first arguments is among the values that forward saves."""
    _, saved, tensors = results(forward)
    return [*range(len(tensors), len(saved)), *range(len(tensors))]


def saved_pairs(forward: Graph, backward: Graph) -> list[tuple[Any, Value]]:
    """Each value that forward saves, with the argument of backward that receives it."""
    saved = results(forward).rest
    return [(saved[position], arg) for position, arg in zip(saved_positions(forward), backward.args)]
