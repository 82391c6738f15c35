"""Regions, `cond` and `while_loop` -> ops that call functions of the same module."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import fx

from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Graph, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.frontend.importer import markers
from fusecut.frontend.importer.builder import Appender
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api.patches import HOPS, STACKING_LOOP
from fusecut.frontend.torch_api.tensors import pytree

aten = torch.ops.aten
_LOOPS = (HOPS.while_loop, STACKING_LOOP)
# Imports a subgraph, given the position of its path and whether the arguments after that are tangents.
ImportBody = Callable[[fx.GraphModule, int, bool], Graph]


class MustInline(Exception):
    """A region cannot be a function."""


class Scopes:
    """Turns the markers of `rng-paths` into counters."""

    def __init__(self, builder: Appender) -> None:
        self.builder = builder
        self.open: list[tuple[list[Value], count[int]]] = [([], count())]

    def mark(self, marker: Any, args: list[Any], example: Any) -> Value | None:
        if marker is markers.LEAVE:
            self.open.pop()
            return None
        if marker is markers.SITE:
            parents, numbers = self.open[-1]
            return self.counter(parents, next(numbers), example)
        path, iteration, part = args
        parents = [path]
        if iteration is not None:  # it is on the CPU
            parents.append(self.builder.add(aten._local_scalar_dense.default, [iteration], [Value("int")]).result)
        self.open.append(([self.counter(parents, part, example)], count()))
        return None

    def counter(self, parents: list[Value], number: int, example: Any) -> Value:
        value = self.builder.add(graph.COUNTER, parents, [Value("int")], value=number).result
        self.builder.known[value] = example
        return value


def is_path(builder: Appender, operand: Any) -> bool:
    """A path is a tensor in FX, where a number would become a constant of the trace, and a number in the IR."""
    return isinstance(operand, Value) and operand.kind == "int" and isinstance(builder.known.get(operand), torch.Tensor)


def without_paths(builder: Appender, tree: Any) -> Any:
    """The arguments of a higher-order op that runs in PyTorch, where a path is a tensor that nothing reads."""

    def replaced(value: Value) -> Value:
        example = builder.known.get(value)
        return builder.full(0, example) if is_path(builder, value) else value  # type: ignore[arg-type,return-value]

    return pytree.tree_map_only(Value, replaced, tree)


class Callees:
    """The functions that a graph calls, directly or not, each after those that it calls."""

    def __init__(self, examples: Examples, import_body: ImportBody) -> None:
        self.examples, self.import_body = examples, import_body
        self.functions: dict[str, Graph] = {}
        self.regions: dict[fx.GraphModule, tuple[str, list[str]]] = {}
        self.numbers = count()

    def emit(self, builder: Appender, target: Any, args: list[Any], example: Any) -> list[Any] | None:
        """The results of a higher-order op, or None if it is not one of ours."""
        if target is HOPS.auto_functionalized_v2 and args[0] is HOPS.invoke_subgraph:
            raise MustInline  # it writes an operand
        if target is HOPS.invoke_subgraph:
            return self.invoke(builder, args[0], args[1].startswith("bw"), args[2:], example)
        if target is HOPS.cond:
            return self.cond(builder, args, example)
        return self.loop(builder, args, example, target is not _LOOPS[0]) if target in _LOOPS else None

    def invoke(
        self, builder: Appender, gm: fx.GraphModule, is_gradient: bool, operands: list[Any], example: Any
    ) -> Any:
        path = _path_among(builder, operands)
        if path is None or gm.graph.find_nodes(op="call_function", target=HOPS.with_effects):
            raise MustInline
        if gm not in self.regions:
            function = self.import_body(gm, path, is_gradient)
            _return_own_tensors(function, function.outputs)
            name = f"region{next(self.numbers)}{'_gradient' * is_gradient}"
            self.functions[name], self.regions[gm] = function, (name, _pass_sizes([function]))
        name, sizes = self.regions[gm]
        # A gradient's graph ends by returning forward's results again, which nothing reads.
        wanted = example[: path + 1] if is_gradient else example
        operands = [*operands, *map(expr.symbol, sizes)]
        return _add(builder, graph.INVOKE, operands, wanted, callee=name, path=path)

    def cond(self, builder: Appender, args: list[Any], example: Any) -> Any:
        test, left, right, operands = args
        if (path := _path_among(builder, operands)) is None:
            return None
        number = next(self.numbers)
        branches = {f"then{number}": left, f"otherwise{number}": right}
        functions = {name: self.import_body(gm, path, False) for name, gm in branches.items()}
        for function in functions.values():
            _return_own_tensors(function, [self.examples.value(each) for each in example])
        self.functions.update(functions)
        sizes = map(expr.symbol, _pass_sizes(list(functions.values())))
        return _add(
            builder, graph.COND, [test, *operands, *sizes], example, **dict(zip((attr.THEN, attr.OTHERWISE), branches))
        )

    def loop(self, builder: Appender, args: list[Any], example: Any, stacks: bool) -> list[Any] | None:
        test, step, carried, rest = args
        operands = [*carried, *rest]
        if (path := _path_among(builder, operands)) is None:
            return None
        number = next(self.numbers)
        names = {attr.CONDITION: f"condition{number}", attr.STEP: f"step{number}"}
        functions = [self.import_body(gm, path, False) for gm in (test, step)]
        _return_own_tensors(functions[1], functions[1].outputs)
        self.functions.update(zip(names.values(), functions))
        operands += map(expr.symbol, _pass_sizes(functions))
        return _add(builder, graph.WHILE, operands, example, **names, stacks=stacks)


def _path_among(builder: Appender, operands: Sequence[Any]) -> int | None:
    return next((position for position, operand in enumerate(operands) if is_path(builder, operand)), None)


def _add(builder: Appender, target: str, operands: list[Any], example: Sequence[Any], **attrs: Any) -> list[Any]:
    attrs[attr.REASON] = "it calls compiled functions"
    results = builder.add(target, operands, [builder.new(each) for each in example], **attrs).results
    return [None if each is None else result for result, each in zip(results, example)]


def _pass_sizes(functions: list[Graph]) -> list[str]:
    """Gives functions that take the same operands an argument for each size symbol that one of them cannot find."""
    missing: set[str] = set()
    for function in functions:
        layouts = [arg.layout for arg in function.args if arg.layout]
        needed = set(expr.symbols(*(output for output in function.outputs if isinstance(output, expr.Expr))))
        needed.update(*(node.symbols for node in function.nodes), *(layout.symbols for layout in layouts))
        known = {arg.attrs.get(attr.SIZE) for arg in function.args}
        missing |= needed - known - {str(size) for layout in layouts for size in layout.sizes}
    for function in functions:
        function.args += [Value("int", attrs={attr.SIZE: name}) for name in sorted(missing)]
    return sorted(missing)


def _return_own_tensors(function: Graph, models: Sequence[Any]) -> None:
    """Makes each result the whole of a new storage, laid out like its model: a caller may update it in place."""
    taken: set[Value] = set()
    for number, (output, model) in enumerate(zip(function.outputs, list(models))):
        if not isinstance(output, Value) or not output.layout:
            continue
        root, wanted = output.root, model.layout.at(0)
        is_new = root.node and root.node.target != graph.CONSTANT and attr.ALIASES not in root.node.attrs
        fits = wanted.opaque is not None or output.layout.addresses_like(wanted)
        if is_new and root not in taken and fits and output.offset == 0 and output.layout.extent == root.layout.extent:
            taken.add(root)
        else:
            function.nodes.append(copied := _copy(output, wanted))
            function.outputs[number] = copied.result


def _copy(value: Value, layout: Layout) -> Node:
    args: list[Any]
    if layout.opaque is not None:
        target, args, layout = aten.clone.default, [value, None], value.layout.at(0)
    elif layout.is_dense:
        target, args = aten._to_copy.default, [value, layout.dtype, None, None, None, False, None]
    else:
        target, args = graph.CLONE, [value]
    return value.node.derive(target, args, layout) if value.node else Node(target, args, [Value(layout)])
