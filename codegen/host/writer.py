"""Writes a host plan as one straight-line Python function.

Only integers and names of our own making enter the text. Everything else, a user's strings included, is passed by
reference. A view is made where it is used, so only values that own storage have variables.
"""

from __future__ import annotations

import linecache
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch

from fusecut.codegen.host.plan import HostPlan
from fusecut.dialects import facts, matmul
from fusecut.dialects.facts import Kind, library
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Node, Value, leaves
from fusecut.dialects.ir.layout import Layout
from fusecut.runtime import host_support, offload, pooling_in_pytorch, random_ops_in_pytorch, rng, while_loop
from fusecut.runtime.accumulation import Accumulation
from fusecut.runtime.graphs import redirects

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default, aten.copy.default)
_IN_PYTORCH = {
    graph.DRAW: random_ops_in_pytorch.draw,
    graph.PACK_BITS: random_ops_in_pytorch.pack_bits,
    graph.UNPACK_BITS: random_ops_in_pytorch.unpack_bits,
    graph.MAX_POOL: pooling_in_pytorch.maximum,
    graph.MAX_POOL_POSITION: pooling_in_pytorch.position_of_maximum,
    graph.MAX_POOL_GRADIENT: pooling_in_pytorch.gradient,
    graph.AVERAGE_POOL: pooling_in_pytorch.average,
    graph.AVERAGE_POOL_GRADIENT: pooling_in_pytorch.gradient_of_average,
}
_TRANSFERS = {graph.OFFLOAD: offload.to_host, graph.FETCH: offload.to_device, graph.ARRIVED: offload.arrived}
_IN_PLACE = {aten.addmm.default: aten.addmm_.default, aten.addmm.dtype: aten.addmm.dtype_out}
_files = count()


def write_function(
    name: str,
    plan: HostPlan,
    objects: Sequence[Any],
    kernels: Mapping[Node, Any],
    trusts_arguments: bool,
    callees: Mapping[str, Any] | None = None,
) -> tuple[str, Callable[[list[Any]], list[Any]]]:
    """The source and the function. Unless it `trusts_arguments`, it brings them into their traced layouts."""
    writer = _Writer(plan, objects, kernels, callees or {})
    source = writer.source(name, trusts_arguments)
    file = f"<fusecut {name} {next(_files)}>"
    exec(compile(source, file, "exec"), writer.namespace)
    run = writer.namespace[name]
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # for tracebacks
    weakref.finalize(run, linecache.cache.pop, file, None)
    return source, run


def _is_strided(value: Value) -> bool:
    return value.layout is not None and value.layout.opaque is None


def _is_its_root(value: Value) -> bool:
    return value.root is value or (value.offset == 0 and value.layout.at(0) == value.root.layout.at(0))


def _tuple(items: Iterable[Any]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def _shape(layout: Layout) -> str:
    return f"{_tuple(layout.sizes)}, {_tuple(layout.strides)}"


class _Writer:
    def __init__(
        self, plan: HostPlan, objects: Sequence[Any], kernels: Mapping[Node, Any], callees: Mapping[str, Any]
    ) -> None:
        self.plan, self.function, self.objects, self.kernels, self.callees = (
            plan,
            plan.function,
            objects,
            kernels,
            callees,
        )
        self.namespace = dict(host_support.NAMESPACE)
        self.references: dict[int, str] = {}
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []
        self.device: str | None = None
        # The results that may have been added to a `.grad`, with their positions among all of backward's.
        self.added: dict[Value, int] = {}
        self.strict = self._strict()
        # The values that are known to lie in memory as they were traced. A matmul of those is contiguous.
        self.sound = {result for node in kernels for result in node.results}

    def _strict(self) -> set[Value]:
        """The values that must be laid out as traced. Nearly all of ATen's own ops accept any strides."""
        visible = signature.results(self.function).outputs
        strict = {output.root for output in visible if isinstance(output, Value)}
        strict.update(output.root for output in self.function.returned() if output.root is not output)
        for node in (step.node for step in self.plan.steps):
            # A function checks its own arguments.
            is_ours = node in self.kernels or (isinstance(node.target, str) and node.target != graph.MATMUL)
            is_strict = (is_ours and not node.callees) or attr.ALIASES in node.attrs
            is_strict |= library.about(node.target).needs_its_layouts
            strict.update(operand.root for operand in node.operands if is_strict or not _is_its_root(operand))
        return strict

    def source(self, name: str, trusts_arguments: bool) -> str:
        self.arguments(trusts_arguments)
        prologue, self.lines = self.lines, []
        self.body()
        body = self.lines
        if self.device is not None:
            enter = next(number for number, line in enumerate(body) if line.startswith("enter_device"))
            prologue.append(f"previous = {body.pop(enter)}")
            body = ["try:", *(f"    {line}" for line in body), "finally:", "    leave_device(previous)"]
        lines = ["if is_autocasting():", f"    return without_autocast({name}, args)", *prologue, *body]
        return f"def {name}(args):\n" + "".join(f"    {line}\n" for line in lines)

    def arguments(self, trusted: bool) -> None:
        given = signature.given(self.function)
        self.lines += [f"[{', '.join(map(self.define, given))}] = args", "args.clear()"]
        needed = set(expr.symbols(*(output for output in self.function.outputs if isinstance(output, Expr))))
        needed.update(*(node.symbols for node in self.function.nodes))
        needed.update(*(arg.layout.symbols for arg in given if not trusted and _is_strided(arg)))
        places = {arg.attrs[attr.SIZE]: self.names[arg] for arg in given if attr.SIZE in arg.attrs}
        for arg in filter(_is_strided, given):
            for method, sizes in (("size", arg.layout.sizes), ("stride", arg.layout.strides)):
                for dim, size in enumerate(sizes):
                    if isinstance(size, Expr):
                        places.setdefault(str(size), f"{self.names[arg]}.{method}({dim})")
        self.lines += [f"{symbol} = {places[symbol]}" for symbol in sorted(needed)]
        for arg in self.function.args:
            if signature.role(arg) == signature.RNG and arg.kind == "journal":
                self.lines.append(f"{self.define(arg)} = {self.reference(rng.new_journal)}()")
            elif signature.role(arg) == signature.RNG:
                device = self.reference(torch.device(arg.layout.device))
                self.lines.append(f"{self.define(arg)} = {self.reference(rng.next_state)}({device})")
            elif not trusted:
                self.conform(arg, "a gradient or saved tensor")

    def body(self) -> None:
        self.free(self.plan.unused_arguments)
        for step in self.plan.steps:
            self.hold_device(step.node)
            (self.journaled if step.node.attrs.get(attr.JOURNALED) else self.node)(step.node)
            self.free(step.last_uses)
        whole = {output for output in self.function.returned() if output.root is output}
        outputs = [self.result(output, whole) for output in self.function.outputs]
        for number, output in enumerate(self.function.outputs):
            if isinstance(output, Value) and output in self.added:
                rest = f"accumulation.rest({self.added[output]})"
                outputs[number] = f"{rest} if {self.names[output.root]} is None else {outputs[number]}"
        self.lines.append(f"return [{', '.join(outputs)}]")

    def result(self, output: Any, whole: set[Value]) -> str:
        """`whole` are the results that own their storage, as each saved tensor does."""
        if not isinstance(output, Value) or output.root is output:
            return self.text(output)
        return f"tracked_{self.view(output)}" if output.root in whole else self.view(output)

    def free(self, values: list[Value]) -> None:
        # The caller holds the arguments of forward anyway.
        values = [v for v in values if v.layout and (v.node or attr.SAVED_TENSORS not in self.function.attrs)]
        if variables := [self.names[value] for value in values if self.names[value].startswith("v")]:
            self.lines.append(f"del {', '.join(variables)}")

    def hold_device(self, node: Node) -> None:
        device = next((v.layout.device for v in (*node.results, *node.operands) if v.layout and v.layout.is_cuda), None)
        if device not in (None, self.device):
            self.device = device
            self.lines.append(f"enter_device({torch.device(device).index or 0})")

    def define(self, value: Value) -> str:
        self.names[value] = f"v{len(self.names)}"
        return self.names[value]

    def reference(self, thing: Any, prefix: str = "c") -> str:
        if id(thing) not in self.references:
            self.references[id(thing)] = name = f"{prefix}{len(self.references)}"
            self.namespace[name] = thing
        return self.references[id(thing)]

    def callee(self, op: Any) -> str:
        """ATen's names are ours to print."""
        return self.reference(host_support.entry_point(op), f"{op.namespace}_{op.overloadpacket.__name__}_")

    def text(self, arg: Any) -> str:
        if isinstance(arg, Value):
            return self.names[arg.root] if _is_its_root(arg) else self.view(arg)
        if type(arg) is list:
            return f"[{', '.join(map(self.text, arg))}]"
        return repr(arg) if arg is None or type(arg) in (bool, int, Expr) else self.reference(arg)

    def view(self, value: Value) -> str:
        return f"view({self.names[value.root]}, {_shape(value.layout)}, {value.offset})"

    def call_text(self, op: Any, texts: list[str], args: Sequence[Any]) -> str:
        declared = list(zip(op._schema.arguments, texts, args))

        def is_default(argument: Any, arg: Any) -> bool:
            default = argument.default_value
            return argument.has_default_value() and type(default) is type(arg) and default == arg

        positional = [item for item in declared if not item[0].kwarg_only]
        while positional and is_default(positional[-1][0], positional[-1][2]):
            positional.pop()
        keywords = [f"{a.name}={text}" for a, text, arg in declared if a.kwarg_only and not is_default(a, arg)]
        return f"{self.callee(op)}({', '.join([*(text for _, text, _ in positional), *keywords])})"

    def allocate(self, value: Value) -> str:
        layout = value.layout
        kind, dtype = torch.device(layout.device).type, self.reference(layout.dtype)
        if kind in ("cpu", "cuda"):
            made = f"empty_{kind}({_shape(layout)}, {dtype})"
        else:
            made = f"empty_strided({_shape(layout)}, dtype={dtype}, device={self.reference(layout.device)})"
        self.lines.append(f"{self.define(value)} = {made}")
        return self.names[value]

    def conform(self, value: Value, what: str) -> None:
        if value not in self.strict or not _is_strided(value) or value.layout.numel == 0:
            return
        name, dtype, shape = self.names[value], self.reference(value.layout.dtype), _shape(value.layout)
        self.lines += [
            "try:",
            f"    assert_layout({name}, {shape})",
            f"    if {name}.dtype is not {dtype} or is_lazy({name}): raise AssertionError",
            "except AssertionError:",
            f"    {name} = conform({name}, {shape}, {dtype}, {self.reference(what)})",
        ]

    def journaled(self, node: Node) -> None:
        device = self.reference(torch.device(node.result.layout.device))
        self.lines.append(
            f"with {self.reference(rng.journaled)}({', '.join(map(self.text, node.args[-2:]))}, {device}):"
        )
        start = len(self.lines)
        self.node(node)
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]

    def counter(self, node: Node) -> None:
        path = [*map(self.text, node.args), str(int(node.attrs[attr.VALUE]))]
        if all(step.isdigit() for step in path):
            self.names[node.result] = str(rng.counter(*map(int, path))) if node.args else path[0]
        else:
            self.lines.append(f"{self.define(node.result)} = {self.reference(rng.counter)}({', '.join(path)})")

    def control(self, node: Node) -> None:
        first, *second = (self.reference(self.callees[name], "function") for name in node.callees)
        operands = node.args[node.target == graph.COND :]
        if node.target == graph.WHILE:
            settings = f"{len(node.results)}, {bool(node.attrs.get('stacks'))}"
            call = f"{self.reference(while_loop.run_loop)}({first}, {second[0]}, {self.text(operands)}, {settings})"
        else:
            callee = f"({first} if {self.text(node.args[0])} else {second[0]})" if second else first
            call = f"{callee}({self.text(operands)})"
        self.lines.append(f"[{', '.join(map(self.define, node.results))}] = {call}")
        for result in node.results:
            self.conform(result, f"a result of {node.name}")

    def node(self, node: Node) -> None:
        if node.target == graph.COUNTER:
            self.counter(node)
        elif node.callees:
            self.control(node)
        elif node.target == graph.RESERVE:
            device = self.reference(torch.device(node.result.layout.device))
            advance = self.text(node.args[0])
            self.lines.append(f"{self.define(node.result)} = {self.reference(rng.reserve)}({device}, {advance})")
        elif node.target == graph.CONSTANT:
            self.names[node.result] = self.reference(self.objects[node.attrs[attr.OBJECT]])
        elif node.target == graph.WRITE_BACK:
            self.lines.append(f"{self.text(node.args[0])}.copy_({self.text(node.args[1])})")
        elif node in self.kernels:
            self.launch(node)
        elif node.target == graph.CLONE:
            self.clone(node.args[0], node.result, node.attrs.get(attr.OVERWRITTEN, False))
        elif node.target == graph.UPDATE:
            self.update(node)
        elif node.target == graph.CALL:
            self.call(node)
        elif node.target in _TRANSFERS:
            args = [self.text(node.args[0])]
            args += [self.reference(torch.device(node.result.layout.device))] if node.target == graph.FETCH else []
            self.lines.append(
                f"{self.define(node.result)} = {self.reference(_TRANSFERS[node.target])}({', '.join(args)})"
            )
        elif node.target in _IN_PYTORCH:
            args = [self.allocate(node.result), *map(self.text, node.args)]
            if node.target == graph.DRAW:
                args.append(f"distribution={self.reference(node.attrs['distribution'])}")
            self.lines.append(f"{self.reference(_IN_PYTORCH[node.target])}({', '.join(args)})")
        elif attr.GRADIENTS in node.attrs:
            self.gradient(node)
        elif not self.fill(node):
            self.library_call(node)

    def launch(self, node: Node) -> None:
        kernel, operands = self.kernels[node], [self.text(operand) for operand in node.operands]
        for result, written in zip(node.results, node.attrs.get(attr.WRITES) or [-1] * len(node.results)):
            if written < 0:
                self.allocate(result)
            elif result.layout.sizes == node.args[written].layout.sizes:
                self.lines.append(f"{self.define(result)} = {operands[written]}")
            else:
                self.lines.append(f"{self.define(result)} = view({operands[written]}, {_shape(result.layout)}, 0)")
        args = [*operands, *(self.names[result] for result in node.results), *kernel.symbols]
        self.lines.append(f"{self.reference(kernel, 'kernel')}({', '.join(args)})")

    def clone(self, source: Value, result: Value, is_overwritten: bool = False) -> None:
        if not _is_strided(result):
            self.lines.append(f"{self.define(result)} = {self.text(source)}.clone()")
        elif is_overwritten:
            self.allocate(result)
        else:
            self.lines.append(f"fill({self.allocate(result)}, {self.text(source)})")

    def update(self, node: Node) -> None:
        if attr.WRITES in node.attrs:
            self.lines.append(f"{self.define(node.result)} = {self.text(node.args[0])}")
        else:
            self.clone(node.args[0], node.result)
        window = self.names[node.result]
        if attr.WINDOW in node.attrs:
            window = f"view({window}, {_shape(node.window)}, {node.window.offset})"
        self.lines.append(self.call_text(node.overload, [window, *map(self.text, node.args[1:])], node.args))

    def fill(self, node: Node) -> bool:
        """Makes an allocation, fill or copy directly in its layout. Returns False for any other op."""
        is_allocation = facts.kind_of(node) is Kind.ALLOCATION
        if not (is_allocation or node.target in _COPIES or node.target == aten.full.default):
            return False
        is_plain = all(_is_strided(v) for v in (node.result, *node.operands) if v.layout)
        if not is_plain or node.arg("pin_memory") or node.arg("non_blocking"):
            return False
        if node.target in _COPIES:
            source = node.args[node.target == aten.copy.default]
            if not isinstance(source, Value) or not source.layout or node.result.layout.overlaps_itself:
                return False
            self.lines.append(f"{self.allocate(node.result)}.copy_({self.text(source)})")
        elif is_allocation:
            self.allocate(node.result)
        else:
            self.lines.append(f"{self.allocate(node.result)}.fill_({self.text(node.arg('fill_value'))})")
        return True

    def library_call(self, node: Node) -> None:
        op, args = matmul.as_aten(node) if node.target == graph.MATMUL else (node.target, node.args)
        op = _IN_PLACE[op] if attr.WRITES in node.attrs else op
        args = [*args, args[0]] if op == aten.addmm.dtype_out else args
        call = self.call_text(op, [self.text(arg) for arg in args], args)
        lists = [isinstance(result.type, torch.ListType) for result in op._schema.returns]
        names = ", ".join(map(self.define, node.results))
        if not node.results:
            self.lines.append(call)
        elif lists == [False]:
            self.lines.append(f"{names} = {call}")
        else:
            self.lines.append(
                f"[{names}] = flatten({call})" if len(lists) > 1 and any(lists) else f"[{names}] = {call}"
            )
        is_sound = node.target == graph.MATMUL and self.sound.issuperset(each.root for each in node.operands)
        for result in node.results:
            if is_sound and result.layout.is_contiguous:
                self.sound.add(result)
            else:
                self.conform(result, f"a result of {node.name}")

    def gradient(self, node: Node) -> None:
        """A matmul whose result is None if it has been added to the weights' `.grad`s."""
        count, *positions = map(int, node.attrs[attr.GRADIENTS])
        if not self.added:
            self.lines.append(f"accumulation = {self.reference(Accumulation)}({count})")
        args = ", ".join(map(self.text, matmul.as_aten(node)[1]))
        self.lines.append(f"if not accumulation.add({_tuple(positions)}, {args}):")
        start = len(self.lines)
        self.library_call(node)
        self.lines[start:] = [f"    {line}" for line in self.lines[start:]]
        self.lines += ["else:", f"    {self.names[node.result]} = None"]
        parts = dict.fromkeys(each for each in self.function.returned() if each.root is node.result)
        self.added |= zip(sorted(parts, key=lambda part: expr.example(part.offset)), positions, strict=True)

    def call(self, node: Node) -> None:
        callee = self.reference(self.objects[node.attrs[attr.OBJECT]], "call")
        args = ", ".join(map(self.text, leaves(node.args)))
        call = f"{callee}({args})"
        if node.attrs.get(attr.CAPTURABLE):
            self.lines.append(f"{self.reference(redirects.note_foreign)}({args})")
        self.lines.append(f"[{', '.join(map(self.define, node.results))}] = {call}" if node.results else call)
        what = f"a result of {node.name}"
        for result, updated in zip(node.results, node.attrs.get(attr.UPDATES) or [-1] * len(node.results)):
            if updated < 0 and result in self.strict and _is_strided(result) and result.layout.numel != 0:
                device = self.reference(torch.device(result.layout.device))
                self.lines.append(f"check_device({self.names[result]}, {device}, {self.reference(what)})")
                self.conform(result, what)
