"""The error for a memory budget that cannot be met. Importing it loads neither PyTorch nor MLIR."""

from __future__ import annotations


class BudgetError(RuntimeError):
    """No plan fits `budget` bytes. A budget of `smallest` bytes succeeds."""

    def __init__(self, budget: int, smallest: int) -> None:
        super().__init__(budget, smallest)
        self.budget, self.smallest = budget, smallest

    def __str__(self) -> str:
        return (
            f"a memory budget of {describe(self.budget)} cannot be met: "
            f"the smallest possible one for this graph is {describe(self.smallest)}"
        )


def describe(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << power:
            return f"{size} bytes ({size / (1 << power):.2f} {unit})"
    return f"{size} bytes"
