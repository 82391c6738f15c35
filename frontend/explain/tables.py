"""The tables that the text and the page both show. Equal rows, such as those of equal layers, are counted."""

from __future__ import annotations

import linecache
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusecut.dialects.ir.graph import Source
from fusecut.frontend.explain.findings import Decision, GraphReport


class Line(NamedTuple):
    place: str
    path: str
    code: str


class Row(NamedTuple):
    cells: tuple[str, ...]
    lines: tuple[Line, ...]


class Table(NamedTuple):
    title: str
    total: int
    columns: tuple[str, ...]  # the source lines come after them
    rows: list[Row]


NUMERIC = ("count", "read", "written", "each")


def size(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def lines(sources: Iterable[Source | None]) -> tuple[Line, ...]:
    return tuple(
        Line(f"{os.path.basename(each.file)}:{each.line}", each.file, linecache.getline(*each).strip())
        for each in sources
        if each
    )


def short(op: str) -> str:
    return op.split(".")[1] if op.startswith(("aten.", "prims.", "fusecut.")) else op


def notes(graph: GraphReport) -> list[str]:
    traced = f". Each process traces it first, because {graph.why_traced}" * bool(graph.why_traced)
    others = {"Repeated layers": graph.layers, "Dead rows": graph.dead_rows}
    return [f"Cache: {graph.cache}{traced}", *(f"{title}: {text}" for title, text in others.items() if text)]


def tables(graph: GraphReport) -> list[Table]:
    kernels = Counter(graph.kernels)
    calls = Counter((each.function, short(each.op)) for each in graph.in_pytorch if each.is_library_call)
    rows = [
        Row(
            (str(count), k.function, k.name, size(k.bytes_read), size(k.bytes_written), _counted(k.ops)),
            lines(k.sources),
        )
        for k, count in sorted(
            kernels.items(), key=lambda item: -item[1] * (item[0].bytes_read + item[0].bytes_written)
        )
    ]
    return [
        Table("Kernels", len(graph.kernels), ("count", "in", "kernel", "read", "written", "ops"), rows),
        _decisions("Saved for backward", graph.saved),
        _decisions("Recomputed in backward", graph.recomputed),
        _decisions("Copies that were kept", graph.copies),
        _decisions("Left to PyTorch", [each for each in graph.in_pytorch if not each.is_library_call]),
        Table(
            "Library calls",
            calls.total(),
            ("count", "in", "op"),
            [Row((str(n), *call), ()) for call, n in calls.items()],
        ),
    ]


def _counted(ops: Sequence[str]) -> str:
    return ", ".join(op if count == 1 else f"{count} {op}" for op, count in Counter(map(short, ops)).items())


def _decisions(title: str, decisions: Sequence[Decision]) -> Table:
    largest_first = sorted(Counter(decisions).items(), key=lambda item: -item[0].bytes * item[1])
    rows = [
        Row((str(count), each.function, short(each.op), each.type, size(each.bytes), each.reason), lines([each.source]))
        for each, count in largest_first
    ]
    return Table(title, len(decisions), ("count", "in", "op", "type", "each", "why"), rows)


def wrapped(text: str, first: str = "", rest: str = "  ") -> str:
    """Lines that fit the terminal."""
    width = shutil.get_terminal_size((120, 0)).columns
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def as_text(table: Table, most: int | None) -> str:
    """The last column and the source lines go on in further lines."""
    left_out = len(table.rows) - len(table.rows[:most])
    table = table._replace(rows=table.rows[:most])
    widths = [max(map(len, column)) for column in zip(table.columns, *(row.cells for row in table.rows))]
    widths[-1] = 0

    def aligned(cells: Sequence[str], end: str = "") -> str:
        pads = (str.rjust if name in NUMERIC else str.ljust for name in table.columns)
        return wrapped(
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, cells, widths)) + end, "  ", " " * 11
        )

    body = (aligned(row.cells, f"  ({', '.join(x.place for x in row.lines)})" * bool(row.lines)) for row in table.rows)
    rest = [f"  and {left_out} more in `report.text(rows=None)`"] * bool(left_out)
    return "\n".join([f"{table.title}: {table.total}", *([aligned(table.columns), *body] if table.rows else []), *rest])
