"""`@forward` and `@backward` -> the text of one IREE module, with the tensors that cross its border.

Each argument of `@forward` has a `name` and a `role`: input, state, parameter or rng. Parameters become globals.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import NamedTuple

import torch

from fusecut.codegen.host.plan import HostPlan
from fusecut.codegen.standalone import attention
from fusecut.codegen.standalone.errors import ExportError
from fusecut.codegen.standalone.library import Library
from fusecut.codegen.standalone.steps import Kernels, Steps, why_not_exportable
from fusecut.codegen.standalone.text import Comparison, Requirement, Tensor, Text, element_type, quoted, tensor_type
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.expr import Expr, Size
from fusecut.dialects.ir.graph import Graph, Module, Value
from fusecut.dialects.ir.layout import Layout

FORMAT_VERSION = 1
PARAMETER_SCOPE = "model"
SIZES = "sizes"


class Port(NamedTuple):
    """An input or output of a function."""

    name: str
    sizes: tuple[Size, ...]
    dtype: torch.dtype


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]


@dataclass(frozen=True)
class Standalone:
    source: str
    signatures: dict[str, Signature]


def write_module(
    module: Module, results: Mapping[str, Sequence[str]], requirements: Sequence[Requirement]
) -> Standalone:
    """`results` names what each function returns, apart from saved values. Call it inside `compiling()`."""
    for node in (node for function in module.functions.values() for node in function.nodes):
        if reason := why_not_exportable(node):
            raise ExportError.of(node.name, node.source, reason)
    kernels, library = Kernels(module.target), Library()
    forward = module.functions["forward"]
    parameters = [arg for arg in forward.args if signature.role(arg) == signature.PARAMETER]
    globals_ = {arg: f"@parameter{number}" for number, arg in enumerate(parameters)}
    functions = {name: _Function(Steps(Text(), kernels, library), globals_) for name in module.functions}

    saved = signature.results(forward).saved_tensors
    symbols = sorted(frozenset().union(*(arg.layout.symbols for arg in forward.args if arg.layout)))
    functions["forward"].forward(forward, results["forward"], saved, requirements)
    if "backward" in functions:
        functions["forward"].give_sizes(symbols)
        functions["backward"].backward(module.functions["backward"], results["backward"], saved, symbols)

    declarations = [
        f"util.global private {name} = #flow.parameter.named<{quoted(PARAMETER_SCOPE)}::{quoted(arg.attrs['name'])}>"
        f" : {_flat(arg).type}"
        for arg, name in globals_.items()
    ]
    texts = [function.source(name) for name, function in functions.items()]
    source = "\n".join(["module @module {", *declarations, *kernels.sources(), *library.functions, *texts, "}"])
    return Standalone(source, {name: function.signature for name, function in functions.items()})


def _flat(value: Value) -> Tensor:
    return Tensor("", (value.layout.extent,), value.layout.dtype)


def _saved_as(layout: Layout) -> torch.dtype:
    """NumPy's files have no bfloat16, and nothing but backward reads a saved value."""
    return torch.int16 if layout.dtype == torch.bfloat16 else layout.dtype


class _Function:
    def __init__(self, steps: Steps, globals_: Mapping[Value, str]) -> None:
        self.steps, self.text, self.globals = steps, steps.text, globals_
        self.signature = Signature([], [])
        self.arguments: list[Tensor] = []
        self.results: list[Tensor] = []

    def forward(
        self, function: Graph, names: Sequence[str], saved: Sequence[Value], requirements: Sequence[Requirement]
    ) -> None:
        given = [arg for arg in function.args if arg.layout and arg not in self.globals]
        tensors = [self.take(arg.attrs.get(attr.NAME, "rng"), arg.layout.sizes, arg.layout.dtype) for arg in given]
        self.check_sizes()
        for requirement in requirements:
            self.text.require(requirement)
        self.steps.storage.update(zip(given, map(self.text.flatten, tensors)))
        self.steps.storage.update((arg, self.load(arg)) for arg in self.globals)
        self.run(function, names)
        for number, value in enumerate(saved):
            if value not in self.globals:
                span = self.steps.span(value)
                self.give(f"saved{number}", self.text.reshape(span, span.sizes, _saved_as(value.layout)))

    def backward(self, function: Graph, names: Sequence[str], saved: Sequence[Value], symbols: Sequence[str]) -> None:
        args = [arg for arg in function.args if arg.layout]
        taken: dict[Value, Tensor] = {}
        for number, (arg, value) in enumerate(zip(args, saved)):
            if value in self.globals:
                self.steps.storage[arg] = self.load(value)
            else:
                taken[arg] = self.take(f"saved{number}", [arg.layout.extent], _saved_as(arg.layout))
        self.take_sizes(symbols)
        for arg in args[len(saved) :]:
            taken[arg] = self.take(arg.attrs[attr.NAME], arg.layout.sizes, arg.layout.dtype)
        self.check_sizes()
        for arg, tensor in taken.items():
            self.steps.storage[arg] = self.text.reshape(tensor, [arg.layout.extent], arg.layout.dtype)
        self.run(function, names)

    def run(self, function: Graph, names: Sequence[str]) -> None:
        for node in (step.node for step in HostPlan(function, self.steps.kernels.target).steps):
            attention.export(self.steps, node) if node.target == graph.ATTENTION else self.steps.run(node)
        for name, value in zip(names, function.outputs):
            self.give(name, self.steps.dense(value))

    def load(self, parameter: Value) -> Tensor:
        flat = _flat(parameter)
        return flat._replace(name=self.text.op(f"util.global.load {self.globals[parameter]} : {flat.type}"))

    def take(self, name: str, sizes: Sequence[Size], dtype: torch.dtype) -> Tensor:
        self.signature.inputs.append(Port(name, tuple(sizes), dtype))
        self.arguments.append(Tensor(self.text.fresh(), tuple(sizes), dtype))
        return self.arguments[-1]

    def give(self, name: str, tensor: Tensor) -> None:
        self.signature.outputs.append(Port(name, tensor.sizes, tensor.dtype))
        self.results.append(tensor)

    def give_sizes(self, symbols: Sequence[str]) -> None:
        """Backward's tensors are flat, so it cannot read the size symbols from their shapes."""
        if symbols:
            text, sizes = self.text, Tensor("", (len(symbols),), torch.int64)
            values = [text.op(f"arith.index_cast {text.size(expr.symbol(name))} : index to i64") for name in symbols]
            self.give(SIZES, sizes._replace(name=text.op(f"tensor.from_elements {', '.join(values)} : {sizes.type}")))

    def take_sizes(self, symbols: Sequence[str]) -> None:
        if symbols:
            text, sizes = self.text, self.take(SIZES, [len(symbols)], torch.int64)
            for number, name in enumerate(symbols):
                value = text.op(f"flow.tensor.load {sizes.name}[{text.size(number)}] : {sizes.type}")
                text.sizes[expr.symbol(name)] = text.op(f"arith.index_cast {value} : i64 to index")

    def check_sizes(self) -> None:
        """Reads each size symbol from the first dimension that is one, and checks the others. IREE checks the rest."""
        text, found = self.text, list[tuple[Expr, Size, str]]()
        for port, tensor in zip(self.signature.inputs, self.arguments):
            for dim, size in enumerate(tensor.sizes):
                if isinstance(size, Expr):
                    actual = expr.symbol(f"given{len(found)}")
                    text.sizes[actual] = text.op(f"tensor.dim {tensor.name}, {text.size(dim)} : {tensor.type}")
                    found.append((actual, size, f"dimension {dim} of {port.name} does not fit the other sizes"))
                    if str(size) in expr.symbols(size):
                        text.sizes.setdefault(size, text.sizes[actual])
        for actual, size, message in found:
            text.require(Requirement((Comparison("eq", actual, size),), message))

    def source(self, name: str) -> str:
        self.steps.raise_errors()
        recorded = {
            "format": str(FORMAT_VERSION),
            "iree": version("iree-base-compiler"),
            "inputs": json.dumps([port.name for port in self.signature.inputs]),
            "outputs": json.dumps([port.name for port in self.signature.outputs]),
        }
        reflection = ", ".join(f"fusecut.{key} = {quoted(value)}" for key, value in recorded.items())
        arguments = ", ".join(f"{tensor.name}: {_public_type(tensor)}" for tensor in self.arguments)
        results = ", ".join(map(_public_type, self.results))
        names, types = (", ".join(getattr(tensor, part) for tensor in self.results) for part in ("name", "type"))
        header = f"func.func @{name}({arguments}) -> ({results}) attributes {{iree.reflection = {{{reflection}}}}} {{"
        return "\n".join([header, *self.text.lines, f"return {names} : {types}", "}"])


def _public_type(tensor: Tensor) -> str:
    """Integers have no sign inside the module, and would leave it as signed."""
    if tensor.dtype != torch.uint8:
        return tensor.type
    return f"{tensor.type} {{iree.abi.encoding = {tensor_type(tensor.sizes, 'u' + element_type(tensor.dtype))}}}"
