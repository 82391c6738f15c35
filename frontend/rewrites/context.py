"""What a rewrite of Dynamo's graph is given beside the graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fusecut.dialects.ir.refusals import Refusal
from fusecut.dialects.target import Target
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.rewrites.attention.reading import MaskReading, Patterns
from fusecut.pipelines.options import Options


@dataclass
class Context:
    options: Options
    inputs: Sequence[Any]
    target: Target
    # Whether a mask may be read before each call, to choose between variants of the graph.
    has_variants: bool = True
    # How attention's masks are read, and what they hold in the variant at hand. The first variant sets both.
    masks: MaskReading | None = None
    patterns: Patterns = ()
    # The name of the rewrite that is running, and the near matches that the rewrites have refused.
    rewrite: str = ""
    refusals: list[Refusal] = field(default_factory=list)

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def refuse(self, node: fx.Node, reason: object) -> None:
        self.refusals.append(Refusal(self.rewrite, str(reason), source_of(node.stack_trace)))
