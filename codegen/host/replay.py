"""Puts CUDA graphs behind a compiled graph's forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fusecut.codegen.host import graph_split
from fusecut.codegen.host.plan import HostPlan
from fusecut.codegen.host.program import Program
from fusecut.dialects.ir import attributes as attr, expr, signature
from fusecut.dialects.ir.graph import Graph, Value
from fusecut.dialects.tuning import Tuning
from fusecut.runtime.graphs.capture import Functions
from fusecut.runtime.graphs.lanes import Lanes
from fusecut.runtime.graphs.replayable import Run, Shape
from fusecut.runtime.graphs.replayer import Replayer
from fusecut.runtime.graphs.stream_capture import is_possible


class Demands(NamedTuple):
    """What the passes know of a graph, and its programs do not."""

    # The arguments of forward that backward writes, whichever tangents it gets.
    written_late: Collection[int]
    footprint: Callable[[Sequence[Any]], int | None]
    budget: int | None
    tuning: Tuning
    # Given the sizes, how long both functions keep the GPU busy.
    busy_seconds: Callable[[Mapping[str, int]], float]
    # Given forward's sizes, the likely values of those that only backward has.
    later_sizes: Callable[[Mapping[str, int]], Mapping[str, int]] = lambda sizes: {}


class Runs(NamedTuple):
    forward: Run
    backward: Any
    # Gives up the memory of their CUDA graphs.
    release: Callable[[], None] = lambda: None
    # Whether the next backward will neither replay nor be learned from.
    declines: Callable[[], bool] = lambda: True
    # Queues the part of backward that comes before its CUDA graph, and gives a function that runs the rest.
    begin: Callable[[list[Any]], Callable[[], list[Any]]] | None = None


def replayed(programs: Mapping[str, Program], runs: Runs, objects: Sequence[Any], demands: Demands) -> Runs:
    """`runs`, which stand for the programs, as CUDA graphs where that is safe and pays."""
    forward, backward = programs["forward"], programs.get("backward")
    device = forward.gpu
    if device is None or not is_possible() or (backward and backward.gpu != device):
        return runs
    given = enumerate(signature.given(forward.graph))
    whole = Functions(
        runs.forward,
        runs.backward,
        outputs=len(signature.results(forward.graph).outputs) if backward else None,
        saved=signature.saved_positions(forward.graph),
        written={*forward.plan.written_arguments(), *demands.written_late},
        varying=[position for position, arg in given if not arg.layout or arg.layout.symbols],
        device=device,
        gradients=range(len(backward.graph.outputs) if backward else 0),
        footprint=demands.footprint,
        budget=demands.budget,
        tuning=demands.tuning,
    )
    # The ends could not use the pool's memory, so their peak would come on top of it.
    halves = forward.graph, backward.graph if backward else None
    split = graph_split.split(*halves, demands.tuning) if demands.budget is None else None
    if split:
        stitched = _Stitched(forward, backward, split, whole, objects, demands)
        replayer = stitched.replayer
        return Runs(stitched.forward, stitched.backward, replayer.release, replayer.declines, stitched.begin)
    later = backward.graph.args[len(whole.saved) :] if backward else []
    replayer = _replayer(whole, forward.graph, signature.results(forward.graph).rest, later, demands)
    return Runs(replayer.forward, replayer.backward, replayer.release, replayer.declines)


def _replayer(
    functions: Functions, forward: Graph, saved: Sequence[Any], later: Sequence[Value], demands: Demands
) -> Replayer | Lanes:
    """`later` are backward's arguments after the saved values."""
    made = {each.root for each in saved if isinstance(each, Value) and each.layout and each.root.node}
    nbytes = sum(each.layout.numel * each.layout.dtype.itemsize for each in made)
    needed = expr.symbols(nbytes).union(*(each.layout.symbols for each in later if each.layout))

    def all_sizes(args: Sequence[Any]) -> Mapping[str, int]:
        return {**(sizes := signature.sizes_given(forward, args)), **demands.later_sizes(sizes)}

    def tangents(args: Sequence[Any]) -> list[Shape | int | None]:
        return list(map(partial(_shape, all_sizes(args)), later))

    def saved_bytes(args: Sequence[Any]) -> int:
        return expr.evaluate(nbytes, signature.sizes_given(forward, args))

    if needed <= {arg.attrs.get(attr.SIZE) for arg in (*forward.args, *later)}:
        functions = functions._replace(tangents=tangents, saved_bytes=saved_bytes)
        functions = functions._replace(busy_seconds=lambda args: demands.busy_seconds(all_sizes(args)))
    return (Lanes if functions.backward and functions.varying else Replayer)(functions)


def _shape(sizes: Mapping[str, int], value: Value) -> Shape | int | None:
    if not value.layout:
        return sizes.get(value.attrs.get(attr.SIZE, ""))
    layout = value.layout.densified()
    shape, strides = (tuple(expr.evaluate(each, sizes) for each in part) for part in (layout.sizes, layout.strides))
    return Shape(shape, strides, layout.dtype)


def _program(objects: Sequence[Any], name: str, whole: Program, part: graph_split.Part) -> Run:
    kernels = {node: whole.kernels[original] for node, original in part.originals.items() if original in whole.kernels}
    return Program(name, HostPlan(part.function, whole.plan.target), objects, kernels, whole.callees).run


def _positions(wanted: Sequence[Any], available: Sequence[Any]) -> list[int]:
    """Where each wanted value first occurs. A constant is found by its identity."""
    first = {id(value): position for position, value in reversed(list(enumerate(available)))}
    return [first[id(value)] for value in wanted]


class _Stitched:
    """Runs the parts from `graph_split.split`: the middle ones in CUDA graphs, and the ends as they are."""

    def __init__(
        self,
        forward: Program,
        backward: Program | None,
        split: graph_split.Split,
        whole: Functions,
        objects: Sequence[Any],
        demands: Demands,
    ) -> None:
        head, tail = split.forward
        self.tail, self.general = _program(objects, "forward_end", forward, tail), whole.backward
        given = signature.given(forward.graph)
        self.tail_args = _positions(tail.takes, [*given, *head.gives])
        # A value that is both a result and saved is there twice: as the caller's copy, and in the pool.
        outputs, saved, _ = signature.results(forward.graph)
        self.outputs = _positions(outputs, [*head.gives, *tail.gives])
        inner = [*[None] * split.results, *head.gives[split.results :], *tail.gives]
        self.outputs += _positions(saved, inner)
        rest, gradients, tangents = None, list[int | None](), list[Value]()
        if backward and split.backward:
            start, body, end = split.backward
            self.start, rest, self.end = (
                _program(objects, name, backward, part)
                for name, part in zip(("backward_start", "backward", "backward_end"), split.backward)
            )
            self.absent = [
                arg.layout is None and signature.role(arg) == signature.TANGENT for arg in backward.graph.args
            ]
            self.saved = _positions(body.takes[: split.saved], backward.graph.args)
            tangents = body.takes[split.saved :]
            self.done = len(start.gives) - (len(body.takes) - split.saved)
            known = [*start.gives[: self.done], *body.gives]
            self.sizes = _positions([value for value in end.takes if not value.node], backward.graph.args)
            self.end_args = _positions([value for value in end.takes if value.node], known)
            self.gradients = _positions(backward.graph.outputs, [*known, *end.gives])
            gradients = [at - self.done if self.done <= at < len(known) else None for at in self.gradients]
        middle = whole._replace(forward=_program(objects, "forward", forward, head), backward=rest, gradients=gradients)
        middle = middle._replace(outputs=split.results, saved=range(split.saved))
        self.replayer = _replayer(middle, forward.graph, head.gives[split.results :], tangents, demands)

    def forward(self, args: list[Any]) -> list[Any]:
        given = list(args)
        values = self.replayer.forward(args)
        known = given + values
        values += self.tail([known[position] for position in self.tail_args])
        return [values[position] for position in self.outputs]

    def backward(self, args: list[Any]) -> list[Any]:
        if self.general and [arg is None for arg in args] != self.absent:
            return self.general(args)
        return self.begin(args)()

    def begin(self, args: list[Any]) -> Callable[[], list[Any]]:
        inner = [args[position] for position in self.saved]
        sizes = [args[position] for position in self.sizes]
        values = self.start(args)
        inner += values[self.done :]
        del values[self.done :]
        return partial(self._finish, values, inner, sizes)

    def _finish(self, values: list[Any], inner: list[Any], sizes: list[Any]) -> list[Any]:
        values += self.replayer.backward(inner)
        values += self.end(sizes + [values[position] for position in self.end_args])
        return [values[position] for position in self.gradients]
