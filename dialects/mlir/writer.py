"""Writes the Python graph as an MLIR module."""

from __future__ import annotations

from dataclasses import asdict
from functools import cache
from typing import Any
from urllib.parse import quote

import torch
from torch_mlir import ir

from fusecut.dialects.dtypes import ELEMENT_TYPES
from fusecut.dialects.ir import attributes as attr
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import CALLEES, MATMUL, Graph, Module, Node, Source, Value, frozen
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.mlir.context import ENUM_CODES
from fusecut.dialects.mlir.names import CAST, JOURNALED
from fusecut.dialects.mlir.ops import WITH_LEADING_OPERAND
from fusecut.dialects.tuning import Tuning

_CODES = {member: code for members in ENUM_CODES.values() for member, code in members.items()}
# Whether torch-mlir's own definition of an op accepts these operand and result types.
_accepted: dict[tuple, bool] = {}


def is_literal(arg: Any) -> bool:
    """Whether the torch dialect has a constant for `arg`."""
    if isinstance(arg, torch.dtype | torch.layout | torch.memory_format):
        return arg in _CODES
    if type(arg) is int:
        return -(1 << 63) <= arg < 1 << 63
    return arg is None or type(arg) in (bool, float, str, torch.device, Expr)


def write(module: Module, into: ir.Operation) -> None:
    """Replaces the functions of the MLIR module `into`."""
    changed = {name: value for name, value in vars(module.tuning).items() if value != getattr(Tuning, name)}
    target = asdict(module.target) | {"tuning": changed}
    for name, attribute in _attributes({"target": target, "options": module.options}).items():
        into.attributes[name] = attribute
    block = into.regions[0].blocks[0]
    for old in list(block.operations):
        old.operation.erase()
    for name, function in module.functions.items():
        _FunctionWriter(name, function, block)


@cache
def _type(text: str) -> ir.Type:
    return ir.Type.parse(text)


@cache
def _tensor_type(layout: Layout) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) and layout.opaque is None else "?" for size in layout.sizes)
    return _type(f"!torch.vtensor<[{sizes}],{ELEMENT_TYPES.get(layout.dtype, 'unk')}>")


def _type_of(value: Value) -> ir.Type:
    if value.kind == "tensor":
        return _tensor_type(value.layout)
    return _type(f"!{'fusecut' if value.layout else 'torch'}.{value.kind}")


@cache
def _layout_text(layout: Layout | None) -> str:
    return layout.text(with_sizes=layout.opaque is not None) if layout else ""


@cache
def _layouts_attribute(layouts: tuple[Layout | None, ...]) -> ir.Attribute | None:
    texts = [_layout_text(layout) for layout in layouts]
    return ir.ArrayAttr.get([ir.StringAttr.get(text) for text in texts]) if any(texts) else None


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(_type("i64"), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    if isinstance(value, dict):
        return ir.DictAttr.get({name: _attribute(item) for name, item in value.items()})
    return ir.StringAttr.get(value) if isinstance(value, str) else ir.DenseI64ArrayAttr.get(list(value))


def _attributes(attrs: dict[str, Any]) -> dict[str, ir.Attribute]:
    return {f"fusecut.{name}": _attribute(value) for name, value in attrs.items()}


@cache
def _location(source: Source | None) -> ir.Location:
    """MLIR takes only UTF-8, and a path need not be that, so it is escaped as in a URL."""
    if source is None:
        return ir.Location.unknown()
    return ir.Location.file(quote(source.file, safe="/ <>", errors="surrogateescape"), source.line, 0)


def _constant_op(arg: Any) -> tuple[str, str, dict[str, ir.Attribute]]:
    if arg is None:
        return "torch.constant.none", "none", {}
    if isinstance(arg, Expr):
        return "fusecut.size", "int", _attributes({"expr": str(arg)})
    if isinstance(arg, float):
        return "torch.constant.float", "float", {"value": ir.FloatAttr.get_f64(arg)}
    if isinstance(arg, torch.device):
        return "torch.constant.device", "Device", {"value": _attribute(str(arg))}
    value = arg if isinstance(arg, int | str) else _CODES[arg]
    return f"torch.constant.{type(value).__name__}", type(value).__name__, {"value": _attribute(value)}


def _list_type(items: list[ir.Value]) -> ir.Type:
    kinds = {str(item.type).removeprefix("!torch.").partition("<")[0] for item in items} or {"int"}
    if kinds == {"vtensor", "none"}:
        return _type("!torch.list<optional<vtensor>>")
    return _type(f"!torch.list<{kinds.pop() if len(kinds) == 1 and 'list' not in kinds else 'any'}>")


class _FunctionWriter:
    def __init__(self, name: str, function: Graph, parent: ir.Block) -> None:
        attributes = _attributes(function.attrs) | {"sym_name": _attribute(name)}
        op = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(parent))
        inputs = [_type_of(arg) for arg in function.args]
        block = op.regions[0].blocks.append(*inputs)
        self.values: dict[Value, ir.Value] = dict(zip(function.args, block.arguments))
        self.constants: dict[Any, ir.Value] = {}
        # Constants go before this op, at the top of the function, where groups can see them too.
        marker = ir.Operation.create("torch.constant.none", [_type("!torch.none")], ip=ir.InsertionPoint(block))
        self.top = ir.InsertionPoint(marker)
        outputs = self.block(function, block, "func.return")
        marker.erase()
        op.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, [o.type for o in outputs]))
        described = [arg.attrs | ({"layout": t} if (t := _layout_text(arg.layout)) else {}) for arg in function.args]
        if any(described):
            op.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(_attributes(d)) for d in described])

    def block(self, graph: Graph, block: ir.Block, terminator: str) -> list[ir.Value]:
        at = ir.InsertionPoint(block)
        for node in graph.nodes:
            self.node(node, at)
        outputs = [self.operand(output, at) for output in graph.outputs]
        ir.Operation.create(terminator, [], outputs if terminator == "func.return" else _packed(outputs, at), ip=at)
        return outputs

    def operand(self, arg: Any, at: ir.InsertionPoint) -> ir.Value:
        if type(arg) is Value:
            return self.values[arg]
        if type(arg) is list and any(type(item) in (Value, list) for item in arg):
            return self.list(arg, at)
        key = (type(arg), frozen(arg, id))
        if key not in self.constants:
            if type(arg) is list:
                self.constants[key] = self.list(arg, self.top)
            else:
                name, kind, attributes = _constant_op(arg)
                self.constants[key] = ir.Operation.create(
                    name, [_type(f"!torch.{kind}")], [], attributes, ip=self.top
                ).result
        return self.constants[key]

    def list(self, arg: Any, at: ir.InsertionPoint) -> ir.Value:
        items = [self.operand(item, at) for item in arg]
        return ir.Operation.create("torch.prim.ListConstruct", [_list_type(items)], items, ip=at).result

    def node(self, node: Node, at: ir.InsertionPoint) -> None:
        operands = [self.operand(arg, at) for arg in node.args]
        results = [_type_of(result) for result in node.results]
        attributes = _attributes(node.attrs)
        for name in CALLEES.get(node.target, ()):
            attributes[f"fusecut.{name}"] = ir.FlatSymbolRefAttr.get(node.attrs[name])
        if (layouts := _layouts_attribute(tuple(result.layout for result in node.results))) is not None:
            attributes["fusecut.layout"] = layouts

        inputs = [operand.type for operand in operands]
        unpacked = results
        if (isinstance(node.target, str) and node.target != MATMUL) or attr.JOURNALED in node.attrs:
            leading = int(node.target in WITH_LEADING_OPERAND)
            operands[leading:] = _packed(operands[leading:], at)
            results = [ir.TupleType.get_tuple(results)] if _are_mixed(results) else results

        def create(name: str, /, **extra: ir.Attribute) -> ir.Operation:
            regions, location = int(node.body is not None), _location(node.source)
            return ir.Operation.create(name, results, operands, attributes | extra, None, regions, location, at)

        if isinstance(node.target, str):
            op = create(node.target)
        elif attr.JOURNALED in node.attrs:
            op = create(JOURNALED, name=_attribute(f"torch.{node.target}".removesuffix(".default")))
        else:
            name = f"torch.{node.target}".removesuffix(".default")
            key = (name, *inputs, None, *results)
            if key not in _accepted:
                _accepted[key] = at.block.owner.context.is_registered_operation(name) and _verifies(create(name))
            op = create(name) if _accepted[key] else create("torch.operator", name=_attribute(name))
        made = op if results is unpacked else ir.Operation.create(CAST, unpacked, [op.result], ip=at)
        self.values.update(zip(node.results, made.results))
        if node.body is not None:
            block = op.regions[0].blocks.append(*inputs)
            self.values.update(zip(node.body.args, block.arguments))
            self.block(node.body, block, "fusecut.yield")


def _are_mixed(types: list[ir.Type]) -> bool:
    return any(type_ != types[0] for type_ in types[1:])


def _packed(values: list[ir.Value], at: ir.InsertionPoint) -> list[ir.Value]:
    types = [value.type for value in values]
    if not _are_mixed(types):
        return values
    return [ir.Operation.create(CAST, [ir.TupleType.get_tuple(types)], values, ip=at).result]


def _verifies(trial: ir.Operation) -> bool:
    try:
        return trial.verify()
    except ir.MLIRError:
        return False
    finally:
        trial.erase()
