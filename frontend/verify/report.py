"""The report that `fusecut.verify` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from fusecut.frontend.verify.comparison import Difference
from fusecut.frontend.verify.observation import ERROR, GRADIENT, OUTPUT, WRITE

_SHOWN = 8
_WIDTH = 100
_NAMES = {OUTPUT: "", GRADIENT: "the gradient of ", WRITE: "the new value of ", ERROR: ""}


@dataclass(frozen=True, repr=False)
class Verification:
    name: str
    differences: list[Difference]
    # The rewrite or pass, or `cuda-graphs`, without which there is no difference.
    cause: str | None
    # How many tensors of each kind were compared, in how many compiled calls.
    compared: dict[str, int]
    calls: int
    used_float64: bool
    replayed: bool
    # The number of graphs that were compiled, and why any ran in PyTorch instead.
    graphs: int
    uncompiled: list[str]

    @property
    def ok(self) -> bool:
        return self.graphs > 0 and not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "DIFFERS from eager" if self.differences else "matches eager" if self.ok else "NOT CHECKED"
        lines = [f"{self.name}: {verdict}"]
        lines += [
            f"- {_NAMES[each.kind]}{each.tensor}, call {each.call}: {each.detail}" for each in self.differences[:_SHOWN]
        ]
        if len(self.differences) > _SHOWN:
            lines.append(f"- and {len(self.differences) - _SHOWN} more, in `differences`")
        if self.differences:
            lines.append(
                f"It matches without `{self.cause}`." if self.cause else "No one rewrite or pass is the cause."
            )
        counts = ", ".join(_counted(count, kind) for kind, count in self.compared.items())
        replays = ", with replays of CUDA graphs" if self.replayed else ""
        lines.append(
            f"Compared {counts} in {_counted(self.calls, 'call')} of {_counted(self.graphs, 'graph')}{replays}."
        )
        lines.append(f"Eager's error was measured {'against float64 and ' * self.used_float64}on nudged inputs.")
        lines += [f"A graph ran in PyTorch: {reason}" for reason in self.uncompiled]
        lines += [] if self.graphs else ["Nothing was compiled, so this says nothing about fusecut."]
        return "\n".join(textwrap.fill(line, _WIDTH, subsequent_indent="  ") for line in lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
