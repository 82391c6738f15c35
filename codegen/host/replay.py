"""Puts CUDA graphs behind a compiled graph's forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusecut.codegen.host import graph_split
from fusecut.codegen.host.plan import HostPlan
from fusecut.codegen.host.program import Program
from fusecut.dialects.ir import signature
from fusecut.runtime.capture import Functions
from fusecut.runtime.cuda_graphs import Replayer
from fusecut.runtime.replayable import Run
from fusecut.runtime.stream_capture import is_possible


def replayed(
    programs: Mapping[str, Program],
    runs: tuple[Run, Run | None],
    objects: Sequence[Any],
    room: Callable[[Sequence[Any]], float] | None = None,
) -> tuple[Run, Run | None]:
    """`runs`, which stand for the programs, as CUDA graphs where that is safe and pays. A budget gives their `room`."""
    forward, backward = programs["forward"], programs.get("backward")
    device = forward.gpu
    if device is None or not is_possible() or (backward and backward.gpu != device):
        return runs
    # The ends could not use the pool's memory, so their peak would come on top of it.
    split = None if room else graph_split.split(forward.graph, backward.graph if backward else None)
    if split is None:
        outputs = len(signature.results(forward.graph).outputs) if backward else None
        functions = _functions(forward.plan, runs, outputs, signature.saved_positions(forward.graph), device)
        replayer = Replayer(functions._replace(room=room) if room else functions)
        return replayer.forward, replayer.backward
    stitched = _Stitched(forward, backward, split, runs[1], objects, device)
    return stitched.forward, stitched.backward


def _functions(forward: HostPlan, runs: Any, outputs: int | None, saved: Sequence[int], device: int) -> Functions:
    given = enumerate(signature.given(forward.function))
    varying = [position for position, arg in given if not arg.layout or arg.layout.symbols]
    written = forward.written_arguments()
    return Functions(runs[0], runs[1], outputs, saved, written, varying, device)


def _program(objects: Sequence[Any], name: str, whole: Program, part: graph_split.Part) -> Run:
    kernels = {node: whole.kernels[original] for node, original in part.originals.items() if original in whole.kernels}
    return Program(name, HostPlan(part.function), objects, kernels, whole.callees).run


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
        general: Any,
        objects: Sequence[Any],
        device: int,
    ) -> None:
        head, tail = split.forward
        self.tail, self.general = _program(objects, "forward_end", forward, tail), general
        given = signature.given(forward.graph)
        self.tail_args = _positions(tail.takes, [*given, *head.gives])
        # A value that is both a result and saved is there twice: as the caller's copy, and in the pool.
        outputs, saved, _ = signature.results(forward.graph)
        self.outputs = _positions(outputs, [*head.gives, *tail.gives])
        inner = [*[None] * split.results, *head.gives[split.results :], *tail.gives]
        self.outputs += _positions(saved, inner)
        rest = None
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
            self.done = len(start.gives) - (len(body.takes) - split.saved)
            known = [*start.gives[: self.done], *body.gives]
            self.sizes = _positions([value for value in end.takes if not value.node], backward.graph.args)
            self.end_args = _positions([value for value in end.takes if value.node], known)
            self.gradients = _positions(backward.graph.outputs, [*known, *end.gives])
        runs = _program(objects, "forward", forward, head), rest
        self.replayer = Replayer(_functions(forward.plan, runs, split.results, range(split.saved), device))

    def forward(self, args: list[Any]) -> list[Any]:
        given = list(args)
        values = self.replayer.forward(args)
        known = given + values
        values += self.tail([known[position] for position in self.tail_args])
        return [values[position] for position in self.outputs]

    def backward(self, args: list[Any]) -> list[Any]:
        if [arg is None for arg in args] != self.absent:
            return self.general(args)
        inner = [args[position] for position in self.saved]
        sizes = [args[position] for position in self.sizes]
        values = self.start(args)
        inner += values[self.done :]
        del values[self.done :]
        values += self.replayer.backward(inner)
        values += self.end(sizes + [values[position] for position in self.end_args])
        return [values[position] for position in self.gradients]
