"""Matmuls and convolutions as linalg functions, by torch-mlir's own lowering. IREE schedules them.

No other op takes this way: that lowering loses NaNs, checks no index and sums halves in half precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir._mlir_libs._torchMlir import register_dialect
from torch_mlir.passmanager import PassManager

from fusecut.codegen.standalone.errors import ExportError
from fusecut.dialects.dtypes import math_type
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, remap
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.mlir import writer

aten = torch.ops.aten
_PIPELINE = "builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"


def can_lower(node: Node) -> bool:
    return node.target in (graph.MATMUL, aten.convolution.default)


def swapped(layout: Layout) -> Layout:
    """The layout with its last two dimensions exchanged."""
    sizes, strides = ((*each[:-2], each[-1], each[-2]) for each in (layout.sizes, layout.strides))
    return replace(layout, sizes=sizes, strides=strides)


def reads_transposed(node: Node, operand: Value) -> bool:
    """Whether the function takes `operand` as its transpose, which saves a copy."""
    if node.target != graph.MATMUL or operand.layout.rank < 2 or operand.layout.is_contiguous:
        return False
    return swapped(operand.layout).is_contiguous


class Library:
    """One private function for each kind of call. It takes dense tensors, one for each operand."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.functions: list[str] = []

    def function_for(self, node: Node) -> str:
        module = ir.Module.create()
        writer.write(Module({"call": _in_full_precision(node)}), module.operation)
        source = module.operation.get_asm(use_local_scope=True)
        if source not in self.names:
            self.names[source] = name = f"{node.name.split('.')[1]}_{len(self.names)}"
            self.functions.append(_lowered(source, name, node))
        return self.names[source]


def _lowered(source: str, name: str, node: Node) -> str:
    with ir.Context() as context:
        context.enable_multithreading(False)
        register_dialect(context)
        module = ir.Module.parse(source)
        function = module.body.operations[0].operation
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        # Tracing has checked the shapes, so a size of 1 at run time is no broadcast.
        function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        try:
            PassManager.parse(_PIPELINE).run(module.operation)
        except ir.MLIRError as error:
            raise ExportError.of(node.name, node.source, "torch-mlir cannot lower it") from error
        function = ir.SymbolTable(module.operation)[name]
        function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        return str(function.get_asm(use_local_scope=True))


def _in_full_precision(node: Node) -> Graph:
    """The op on contiguous tensors, with halves widened and one rounding at the end."""
    nodes: list[Node] = []

    def add(op: Any, args: Sequence[Any], sizes: Sequence[Any], dtype: torch.dtype) -> Value:
        nodes.append(Node(op, args, [Value(Layout.contiguous(sizes, dtype, "cpu"))]))
        return nodes[-1].result

    def cast(value: Value, dtype: torch.dtype) -> Value:
        if value.layout.dtype == dtype:
            return value
        return add(aten.to.dtype, [value, dtype, False, False, None], value.layout.sizes, dtype)

    args, widened = [], {}
    for operand in dict.fromkeys(node.operands):
        layout, is_transposed = operand.layout, reads_transposed(node, operand)
        value = Value(Layout.contiguous((swapped(layout) if is_transposed else layout).sizes, layout.dtype, "cpu"))
        args.append(value)
        if is_transposed:
            value = add(aten.transpose.int, [value, layout.rank - 2, layout.rank - 1], layout.sizes, layout.dtype)
        widened[operand] = cast(value, math_type(layout.dtype))

    result, given = node.result.layout, remap(node.args, widened)
    shape = result.sizes, math_type(result.dtype)
    if node.target == graph.MATMUL:
        value = add(aten.bmm.default if result.rank > 2 else aten.mm.default, given[:2], *shape)
        value = add(aten.add.Tensor, [value, given[2], 1], *shape) if given[2] else value
    else:
        value = add(node.target, given, *shape)
    return Graph(args, nodes, [cast(value, result.dtype)])
