"""What the graph cache holds for one graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from fusecut.frontend.autograd.optimized import Optimized
from fusecut.frontend.autograd.wrappers import Wrappers
from fusecut.frontend.errors import NotCached
from fusecut.frontend.torch_api.dynamo import TensorifyScalarRestartAnalysis, TensorifyState


@dataclass(frozen=True)
class Entry:
    optimized: Optimized
    wrappers: Wrappers
    # The positions of the inputs that the graph may write.
    written: Collection[int]
    # What compiling assumed about sizes and numbers, as SymPy's relations.
    guards: Sequence[Any]
    # What `explain` says of its repeated layers.
    layers: str


@dataclass(frozen=True)
class Restart:
    """Tracing found Python floats that must be constants, and Dynamo has to capture the graph again."""

    floats: Collection[str]

    def repeat(self) -> NoReturn:
        for name in self.floats:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


class Guards:
    """The guards that Dynamo's symbols gain from now on."""

    def __init__(self, shape_env: Any) -> None:
        self.shape_env = shape_env
        self.known = (len(shape_env.guards), set(shape_env.var_to_range)) if shape_env else (0, set())

    def added(self) -> list[Any]:
        found = [guard.expr for guard in self.shape_env.guards[self.known[0] :]] if self.shape_env else []
        if any(not guard.free_symbols <= self.known[1] for guard in found):
            raise NotCached("it is guarded on a number that only tracing knows")
        return found

    def add(self, guards: Sequence[Any]) -> None:
        """They hold, since the key has the values that the symbols had."""
        for guard in guards:
            if not self.shape_env.evaluate_expr(guard):
                raise AssertionError(f"the cached graph's guard {guard} does not hold")
