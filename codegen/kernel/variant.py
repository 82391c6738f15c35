"""One form of a kernel, with what it assumes of sizes and addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from fusecut.codegen.kernel.assumptions import Assumptions
from fusecut.codegen.kernel.emitter import Primitives
from fusecut.codegen.kernel.interface import Dispatch, Workspace
from fusecut.codegen.kernel.stages import Stage
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body

# A variant may take a size to be a multiple of this, which is the most lanes that a vector has.
FACTOR = 8


@dataclass(frozen=True)
class Generator:
    """Writes kernels for one kind of processor."""

    name: str
    primitives: Callable[[Sequence[Body], Mapping[int, int], bool], Primitives]
    schedule: Callable[[Sequence[Body], Assumptions], list[Stage]]
    # Whether vectors need aligned addresses, and 32-bit indices are faster.
    is_gpu: bool
    # Whether a kernel for the CPU runs each thread of a block on a thread of its own, to stand in for a GPU.
    emulates_blocks: bool = False


@dataclass(frozen=True, eq=False)
class Variant:
    dispatches: tuple[Dispatch, ...]
    # They take the buffer numbers after the group's results.
    workspaces: tuple[Workspace, ...]
    assumptions: Assumptions
    # The symbols that the variant takes in units of `FACTOR`.
    multiples: tuple[str, ...]
    generator: Generator

    def symbol_values(self, values: Mapping[str, int]) -> dict[str, int]:
        return {**values, **{quotient(name): values[name] // FACTOR for name in self.multiples}}

    def serves(self, values: Mapping[str, int]) -> bool:
        return self.assumptions.hold_for(self.symbol_values(values))


def skew_symbol(buffer: int) -> str:
    """The elements by which a misaligned buffer starts past the aligned address that is passed for it."""
    return f"nskew{buffer}_1"


@cache
def quotient(name: str) -> str:
    stem, _, example = name.partition("_")
    return f"{stem}by{FACTOR}_{max(int(example or 0) // FACTOR, 1)}"


def magnitudes(bodies: Sequence[Body]) -> list[Size]:
    """Sizes that bound every integer that index arithmetic forms."""
    found: list[Size] = []
    for body in bodies:
        found += [body.rows * body.columns, *(layout.extent for layout in body.buffers if layout)]
        for term in body.terms:
            if term.op in ("index", "philox"):
                found += expr.coefficients(term.data.offset, body.axes).values()
                found += expr.bounds(term.data.offset, body.axes) or ()
            elif term.op == "checked":
                found.append(term.data.size)
    return [size for size in dict.fromkeys(found) if not any(name.startswith("i") for name in expr.symbols(size))]
