"""The report that `fusecut.explain` returns, as data, as text and as a page."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2

from fusecut.dialects.ir.refusals import Refusal
from fusecut.frontend.explain import tables
from fusecut.frontend.explain.advice import Advice
from fusecut.frontend.explain.findings import Decision, GraphReport, Kernel
from fusecut.frontend.explain.timing import Timing
from fusecut.frontend.trial.dynamo import GraphBreak


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    graphs: list[GraphReport]
    graph_breaks: list[GraphBreak]
    # Why a whole graph ran in PyTorch.
    uncompiled: list[str]
    # What a rewrite almost applied to, and why it did not.
    refusals: list[Refusal] = field(default_factory=list)
    # What costs most, first.
    advice: list[Advice] = field(default_factory=list)
    _measure: Callable[[int], list[Timing]] | None = field(default=None, compare=False)

    def measure(self, steps: int = 5) -> list[Timing]:
        """Runs the call again, with a backward if it has one, and times each kernel and library call."""
        if type(steps) is not int or steps < 1:
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")
        return self._measure(steps) if self._measure else []

    @property
    def kernels(self) -> list[Kernel]:
        return [each for graph in self.graphs for each in graph.kernels]

    @property
    def saved(self) -> list[Decision]:
        return [each for graph in self.graphs for each in graph.saved]

    @property
    def recomputed(self) -> list[Decision]:
        return [each for graph in self.graphs for each in graph.recomputed]

    @property
    def copies(self) -> list[Decision]:
        return [each for graph in self.graphs for each in graph.copies]

    @property
    def in_pytorch(self) -> list[Decision]:
        return [each for graph in self.graphs for each in graph.in_pytorch]

    @property
    def summary(self) -> dict[str, str | int]:
        return {
            "graphs": len(self.graphs),
            "graph breaks": len(self.graph_breaks),
            "kernels": len(self.kernels),
            "ops left to PyTorch": len(self.in_pytorch),
            "copies": len(self.copies),
            "saved": tables.size(sum(graph.saved_bytes for graph in self.graphs)),
        }

    def __repr__(self) -> str:
        return self.text()

    def text(self, rows: int | None = 4) -> str:
        """The summary, and then the largest `rows` of each table. None gives them all."""
        parts = [
            f"{self.name}\n" + tables.wrapped(", ".join(f"{name}: {value}" for name, value in self.summary.items()))
        ]
        if self.advice:
            places = ("".join(f" ({line.place})" for line in tables.lines([each.source])) for each in self.advice)
            texts = (f"{each.problem}{place}. {each.remedy}." for each, place in zip(self.advice, places))
            parts.append(
                "\n".join(
                    ["What costs most:", *(tables.wrapped(x, f"  {n}. ", " " * 5) for n, x in enumerate(texts, 1))]
                )
            )
        details = [f"Graph break at {each.source or 'an unknown line'}: {each.reason}" for each in self.graph_breaks]
        details += [f"A graph runs in PyTorch: {reason}" for reason in self.uncompiled]
        refused = {(each.rewrite, each.reason): each.source for each in reversed(self.refusals)}
        details += [
            f"`{name}` left {at or 'a line'} alone: {reason}" for (name, reason), at in reversed(refused.items())
        ]
        parts += map(tables.wrapped, details)
        for number, graph in enumerate(self.graphs, 1):
            parts.append(
                f"Graph {number}: saves {tables.size(graph.saved_bytes)}, peak {tables.size(graph.peak_bytes)}"
                + "".join(f"\n{tables.wrapped(note)}" for note in tables.notes(graph))
            )
            parts.append("\n".join(tables.as_text(table, rows) for table in tables.tables(graph)))
        return "\n\n".join(parts)

    def html(self) -> str:
        """One page that loads nothing else and runs no script."""
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        template = files("fusecut.frontend.explain").joinpath("page.html").read_text(encoding="utf-8")
        return environment.from_string(template).render(report=self, show=tables)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.html(), encoding="utf-8", errors="backslashreplace")
