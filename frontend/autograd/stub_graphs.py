"""The forward and backward graphs that AOTAutograd gets back: each is one call of our program."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusecut.dialects.ir import signature
from fusecut.frontend.autograd.executable import Executable
from fusecut.frontend.graphs.joint_graph import is_tangent, outputs_of
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api.dynamo import LazyGraphModule, TracingContext
from fusecut.runtime.graphs.replayable import Run


def halves(
    joint: fx.GraphModule, executable: Executable, examples: Examples, around: Callable[[Run, list[Any]], list[Any]]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """`around` calls backward with its arguments."""
    forward = executable.compiled.module.functions["forward"]
    outputs, kept, _ = signature.results(forward)
    count = len(outputs)
    placeholders = joint.graph.find_nodes(op="placeholder")
    primals = [(node.name, node.meta) for node in placeholders if not is_tangent(node)]
    tangents = [(node.name, node.meta) for node in placeholders if is_tangent(node)]
    results = [
        (f"result_{number}", _only_value(output.meta)) if isinstance(output, fx.Node) else output
        for number, output in enumerate(outputs_of(joint))
    ]
    saved = [(f"saved_{number}", {"val": examples.like(value)}) for number, value in enumerate(kept)]
    taken = [saved[position] for position in signature.saved_positions(forward)]
    return (
        _one_call(lambda args: executable.forward(args), primals, [*results[:count], *saved]),
        _one_call(lambda args: around(executable.backward, args), taken + tangents, results[count:]),
    )


def _only_value(meta: dict[str, Any]) -> dict[str, Any]:
    return {name: meta[name] for name in ("val", "tensor_meta") if name in meta}


def _one_call(program: Run, inputs: Sequence[tuple[str, dict]], outputs: Sequence[Any]) -> fx.GraphModule:
    """Each input and output is a name and its metadata. An output may be a constant instead."""

    @torch.compiler.disable
    def fusecut_program(*args: Any) -> Any:
        return program(list(args))

    fusecut_program.program = program
    graph = fx.Graph()

    def add(op: str, target: Any, args: tuple, name: str, meta: dict[str, Any]) -> fx.Node:
        node = graph.create_node(op, target, args, name=name)
        node.meta.update(meta)
        return node

    args = tuple(add("placeholder", name, (), name, meta) for name, meta in inputs)
    values = [output[1].get("val") if type(output) is tuple else output for output in outputs]
    call = add("call_function", fusecut_program, args, "results", {"val": values})
    graph.output(
        tuple(
            add("call_function", operator.getitem, (call, number), *output) if type(output) is tuple else output
            for number, output in enumerate(outputs)
        )
    )
    return LazyGraphModule(torch.nn.Module(), graph)


def boxed(program: Run) -> Run:
    """The program in AOTAutograd's calling convention, in which it takes over the list of its arguments."""
    program._boxed_call = True  # type: ignore[attr-defined]
    return program


def _program_of(gm: fx.GraphModule) -> Run | None:
    """None if AOTAutograd has edited the graph."""
    calls = [node for node in gm.graph.nodes if node.op.startswith("call") and node.target is not operator.getitem]
    if len(calls) != 1 or list(calls[0].args) != gm.graph.find_nodes(op="placeholder"):
        return None
    outputs = enumerate(outputs_of(gm))
    gives_all = all(not isinstance(out, fx.Node) or out.args == (calls[0], i) for i, out in outputs)
    return getattr(calls[0].target, "program", None) if gives_all else None


class Outline(NamedTuple):
    """A graph from `halves` without its program and its examples."""

    inputs: list[tuple[str, dict]]
    outputs: list[Any]


def outline(gm: fx.GraphModule) -> Outline | None:
    parts = gm.graph.find_nodes(op="placeholder"), outputs_of(gm)
    named: list[Any] = [[(each.name, {}) if isinstance(each, fx.Node) else each for each in part] for part in parts]
    return Outline(*named) if _program_of(gm) else None


def from_outline(program: Run, outlined: Outline) -> fx.GraphModule:
    return _one_call(program, *outlined)


def unwrap(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """The program of a graph from `halves`, or the graph itself if saved-tensor hooks have been inlined into it."""
    if (context := TracingContext.try_get()) and context.fw_metadata:
        # Backward writes no saved tensor, so `retain_graph` may keep them. A subclass's metadata shares the list.
        (context.fw_metadata.bw_donated_idxs or []).clear()
    if program := _program_of(gm):
        return boxed(program)

    def run(args: list[Any]) -> Any:
        return gm.forward(*args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
