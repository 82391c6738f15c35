"""Declares every attribute of the IR, once. In MLIR each is written `fusecut.<name>`.

The verifier, the key under which groups share a kernel, and what a derived op inherits all follow from this table.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ON_OP, ON_ARGUMENT, ON_FUNCTION = "an op", "an argument", "a function"
_TYPE_NAMES = {bool: "true or false", int: "an integer", str: "text", tuple: "a list of integers"}


@dataclass(frozen=True)
class Declaration:
    type: type
    on: tuple[str, ...] = (ON_OP,)
    # The only values that it may have, if they can be listed.
    choices: tuple[str, ...] = ()
    # Whether ops that differ in it need different kernels.
    affects_lowering: bool = False
    # Whether an op that stands for part of another takes it over.
    is_inherited: bool = False


DECLARED: dict[str, Declaration] = {}


def _declare(name: str, type_: type, **details: Any) -> str:
    DECLARED[name] = Declaration(type_, **details)
    return name


# The op comes from backward, or is backward's copy of an op of forward.
ORIGIN = _declare("origin", str, choices=("forward", "backward"), is_inherited=True)
RECOMPUTED = _declare("recomputed", bool)
# The constraint that `torch.utils.checkpoint` puts on the cut, and the number of the checkpoint.
RECOMPUTING = ("must_recompute", "prefer_recompute")
POLICY = _declare("policy", str, choices=("must_save", "prefer_save", "offload", *RECOMPUTING), is_inherited=True)
CHECKPOINT = _declare("checkpoint", int, is_inherited=True)
# The op is a copy that the user asked for. Backward must not look through it to its operand.
SNAPSHOT = _declare("snapshot", bool)
# The tangents that make an op of backward run, beside those that its operands depend on.
TANGENTS = _declare("tangents", tuple)

# For each result: the operand that it is a changed copy of, is written into, or is a view of; else -1.
UPDATES = _declare("updates", tuple)
WRITES = _declare("writes", tuple, affects_lowering=True)
ALIASES = _declare("aliases", tuple)
# On a matmul of backward: the number of backward's results, then the positions of those that its rows are.
GRADIENTS = _declare("gradients", tuple)
# The op must run, and in order.
EFFECT = _declare("effect", bool)
# It was traced under `torch.use_deterministic_algorithms`, and may not use atomics.
DETERMINISTIC = _declare("deterministic", bool, is_inherited=True)
# On a clone: no element of its operand survives. On an argument: the caller writes it after forward.
OVERWRITTEN = _declare("overwritten", bool, on=(ON_OP, ON_ARGUMENT))
# Why an op runs in PyTorch or is a copy, or why an argument of backward was saved.
REASON = _declare("reason", str, on=(ON_OP, ON_ARGUMENT))

# On an update: its in-place op, and the layout of the part that it is applied to.
OP = _declare("op", str, affects_lowering=True)
WINDOW = _declare("window", str, affects_lowering=True)
# On a group: for each result, the independent loop nest that makes it.
PARTS = _declare("parts", tuple, affects_lowering=True)
# On a group with a matmul: the columns of a tile and the shares of a sum that were timed to be fastest.
SCHEDULE = _declare("schedule", tuple, affects_lowering=True)
# On a call or constant: the number of the captured object. On a call or an exported argument: its name.
OBJECT = _declare("object", int)
NAME = _declare("name", str, on=(ON_OP, ON_ARGUMENT))
# On a call: it only queues work on the GPU, so a CUDA graph can hold it.
CAPTURABLE = _declare("capturable", bool)

DISTRIBUTION = _declare(
    "distribution", str, choices=("uniform", "normal", "integer", "eager_mask"), affects_lowering=True
)
# On a counter: its number.
VALUE = _declare("value", int)
# The last two operands of this random op of PyTorch's are a journal and a counter.
JOURNALED = _declare("journaled", bool)
# On a dropout: how PyTorch's CUDA kernel maps elements to Philox counters.
THREADS, WIDTH, UNIT = (_declare(name, int) for name in ("threads", "width", "unit"))

# The functions that `invoke`, `cond` and `while` call.
CALLEE, THEN, OTHERWISE, CONDITION, STEP = (
    _declare(name, str) for name in ("callee", "then", "otherwise", "condition", "step")
)
# On an `invoke`: the position of its path, and whether it also returns what its backward needs.
PATH = _declare("path", int)
SAVES = _declare("saves", bool)
# On a `while`: it returns the carried values of every iteration.
STACKS = _declare("stacks", bool)
# On any of the three: running it again gives the same result, and takes about this long.
REPEATABLE = _declare("repeatable", bool)
NANOSECONDS = _declare("nanoseconds", int)

# `state` is what an exported function writes.
ROLE = _declare("role", str, on=(ON_ARGUMENT,), choices=("parameter", "input", "state", "tangent", "rng"))
# The tensor is no `nn.Parameter` and needs no gradient; and the caller is free to change it before backward.
IS_DATA = _declare("is_data", bool, on=(ON_ARGUMENT,))
MAY_CHANGE = _declare("may_change", bool, on=(ON_ARGUMENT,))
# On an argument of backward: the saved value is to wait in host memory.
OFFLOADED = _declare("offloaded", bool, on=(ON_ARGUMENT,))
# The size symbol that an integer binds.
SIZE = _declare("size", str, on=(ON_ARGUMENT,))
# On a tangent: it will be None, and the gradients that are None unless it or another that reaches them is given.
ABSENT = _declare("absent", bool, on=(ON_ARGUMENT,))
REACHES = _declare("reaches", tuple, on=(ON_ARGUMENT,))

# How many results are the caller's, and how many of the others are saved tensors.
FORWARD_OUTPUTS = _declare("forward_outputs", int, on=(ON_FUNCTION,))
SAVED_TENSORS = _declare("saved_tensors", int, on=(ON_FUNCTION,))
# Into how many chunks of rows `tile` is to cut the function's MLPs.
ROW_CHUNKS = _declare("row_chunks", int, on=(ON_FUNCTION,))
# Which of the two functions that skip rows `live-rows` is to make of this one.
LIVE_ROWS = _declare("live_rows", str, on=(ON_FUNCTION,), choices=("count", "skip"))
# The floating-point operations, at all rows, of the matmuls that run on a set of rows. `count` lists those of all sets.
SKIPPABLE = _declare("skippable", str, on=(ON_OP, ON_FUNCTION))
# What passes have left alone and why, as JSON.
REFUSALS = _declare("refusals", str, on=(ON_FUNCTION,))

INHERITED = tuple(name for name, declared in DECLARED.items() if declared.is_inherited)
_LOWERED = tuple(name for name, declared in DECLARED.items() if declared.affects_lowering)


def lowering_key(attrs: Mapping[str, Any]) -> tuple:
    return tuple(map(attrs.get, _LOWERED))


def problem(name: str, value: Any, place: str) -> str | None:
    """Why the attribute cannot stand on an op, an argument or a function."""
    declared = DECLARED.get(name)
    if declared is None or place not in declared.on:
        return f"'fusecut.{name}' is not an attribute of {place}"
    if type(value) is not declared.type or (type(value) is tuple and any(type(item) is not int for item in value)):
        return f"'fusecut.{name}' must be {_TYPE_NAMES[declared.type]}"
    if declared.choices and value not in declared.choices:
        return f"'fusecut.{name}' must be one of {', '.join(declared.choices)}"
    return None
