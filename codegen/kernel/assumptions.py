"""What a kernel variant takes for granted about run-time sizes. Asking is what records the guard."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size

# Leaves room for positions past the end, which threads form before they test them.
_NARROW_LIMIT = 1 << 30


class Assumptions:
    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = dict(values)
        self.guards: list[tuple[Size, Callable[[int], Any], Any]] = []

    def _ask(self, size: Size, question: Callable[[int], Any]) -> Any:
        answer = question(expr.evaluate(size, self.values))
        if not isinstance(size, int):
            self.guards.append((size, question, answer))
        return answer

    def most(self, size: Size, cap: int, floor: int = 1) -> int:
        """An upper bound on `size`, or `cap` if that is less. Run-time sizes share a variant up to a power of two."""
        if isinstance(size, int):
            return min(size, cap)
        return self._ask(size, lambda value: min(max(power_of_two(value), floor), cap))

    def is_zero(self, size: Size) -> bool:
        return self._ask(size, lambda value: value == 0)

    def is_multiple(self, size: Size, factor: int) -> bool:
        return self._ask(size, lambda value: value % factor == 0)

    def is_narrow(self, size: Size) -> bool:
        """Whether 32-bit arithmetic can hold `size`."""
        return self._ask(size, lambda value: abs(value) < _NARROW_LIMIT)

    @cached_property
    def _guarded_sizes(self) -> Callable[[Mapping[str, int]], list[int]]:
        return expr.evaluator(size for size, _, _ in self.guards)

    def hold_for(self, values: Mapping[str, int]) -> bool:
        """Nothing more may be asked after this."""
        pairs = zip(self._guarded_sizes(values), self.guards, strict=True)
        return all(question(size) == answer for size, (_, question, answer) in pairs)


class NoAssumptions(Assumptions):
    """Answers as for the largest and least regular sizes, which gives a variant that serves all of them."""

    def __init__(self) -> None:
        super().__init__({})

    def most(self, size: Size, cap: int, floor: int = 1) -> int:
        return min(size, cap) if isinstance(size, int) else cap

    def is_multiple(self, size: Size, factor: int) -> bool:
        return isinstance(size, int) and super().is_multiple(size, factor)

    def is_narrow(self, size: Size) -> bool:
        return isinstance(size, int) and super().is_narrow(size)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
