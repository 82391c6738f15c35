"""Collects what the compiler makes of each graph, and why any graph or call ran uncompiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusecut.codegen.host.program import Program
from fusecut.dialects.ir import refusals
from fusecut.dialects.ir.graph import Module
from fusecut.dialects.ir.refusals import Refusal


@dataclass(frozen=True)
class Compiled:
    """One graph after the last pass, with a program for each of its functions."""

    module: Module
    programs: dict[str, Program]
    # How it came about: `loaded`, `stored` or why it is not cached, and the layers that were traced once.
    notes: dict[str, str] = field(default_factory=dict)
    # Says which ops can skip dead rows. It takes a while.
    dead_rows: Callable[[], str] = str


@dataclass(eq=False)
class Record:
    graphs: list[Compiled] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


_open: list[Record] = []


@contextmanager
def recording() -> Iterator[Record]:
    """Records what any thread compiles in the block. A graph that Dynamo has cached is not compiled again."""
    _open.append(record := Record())
    try:
        yield record
    finally:
        _open.remove(record)


def compiled(graph: Compiled) -> None:
    for record in _open:
        record.graphs.append(graph)
    refused(refusals.of(graph.module.functions["forward"]))


def uncompiled(reason: str) -> None:
    for record in _open:
        if reason not in record.reasons:
            record.reasons.append(reason)


def refused(found: Sequence[Refusal]) -> None:
    for record in _open:
        record.refusals[:] = dict.fromkeys([*record.refusals, *found])
