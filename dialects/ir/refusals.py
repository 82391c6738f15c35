"""The near matches that passes have left alone. A function holds them, as later passes may replace the ops."""

from __future__ import annotations

import json
from typing import NamedTuple

from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.graph import Graph, Source


class Refusal(NamedTuple):
    """A rewrite or pass found what it looks for at `source`, and left it alone."""

    rewrite: str
    reason: str
    source: Source | None


def of(function: Graph) -> list[Refusal]:
    found = json.loads(function.attrs.get(attr.REFUSALS, "[]"))
    return [Refusal(name, reason, source and Source(*source)) for name, reason, source in found]


def add(function: Graph, name: str, reason: str, source: Source | None) -> None:
    function.attrs[attr.REFUSALS] = json.dumps(list(dict.fromkeys([*of(function), Refusal(name, reason, source)])))
