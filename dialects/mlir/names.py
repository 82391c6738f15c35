"""What the name of an MLIR op says about it."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch_mlir import ir

from fusecut.dialects import facts
from fusecut.dialects.attention.ops import STEPS
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import overload_named

CAST = "builtin.unrealized_conversion_cast"
JOURNALED = "fusecut.journaled"
# The prefixes of the ops that are plain arguments in the Python graph.
LITERALS = ("torch.constant.", "torch.prim.ListConstruct", "fusecut.size")


def full_name(op: ir.Operation) -> str:
    return op.attributes["name"].value if op.name in ("torch.operator", JOURNALED) else op.name


def target_named(name: str) -> Any:
    if name.startswith("fusecut."):
        return name
    try:
        return overload_named(name.removeprefix("torch."))
    except (AttributeError, ValueError):
        raise ValueError(f"PyTorch has no op {name}") from None


def is_a_root(op: ir.Operation) -> bool:
    return full_name(op) in (x if isinstance(x, str) else f"torch.{x.overloadpacket}" for x in graph.ROOTS)


def is_step_of_attention(op: ir.Operation) -> bool:
    return any(full_name(op) == f"torch.{step.overloadpacket}" for step in STEPS)


def why_not_in_group(op: ir.Operation) -> str | None:
    """Why a fusion group may not hold `op`, going by its name alone."""
    if op.name.startswith((*LITERALS, CAST, "fusecut.yield", graph.UPDATE)):
        return None
    return _why_not_in_group(full_name(op))


@cache
def _why_not_in_group(name: str) -> str | None:
    try:
        fact = facts.FACTS.get(target_named(name))
    except ValueError as error:
        return str(error)
    if fact and fact.kind is facts.Kind.RANDOM:
        return "a draw without a state is an effect"
    pure = (facts.Kind.VIEW, facts.Kind.POINTWISE, facts.Kind.GATHER, facts.Kind.REDUCTION)
    return None if fact and fact.kind in pure else "it has an effect, or no kernel is known for it"
