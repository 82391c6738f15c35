"""Reads an MLIR module into the Python graph."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any
from urllib.parse import unquote

import torch
from torch_mlir import ir

from fusecut.dialects.dtypes import ELEMENT_TYPES
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.graph import Graph, Module, Node, Source, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.ir.verify import InvalidIR
from fusecut.dialects.mlir.context import ENUM_CODES
from fusecut.dialects.mlir.names import CAST, LITERALS, full_name, target_named
from fusecut.dialects.mlir.ops import flat_types
from fusecut.dialects.target import Target

_DTYPES = {text: dtype for dtype, text in ELEMENT_TYPES.items()}


def read(module: ir.Operation) -> Module:
    functions = {}
    for function in module.regions[0].blocks[0].operations:
        op = function.operation
        if op.name != "func.func" or len(op.regions[0].blocks) != 1:
            raise InvalidIR(f"{_source(op) or 'input'}: expected a function with one block, got '{op.name}'")
        block = op.regions[0].blocks[0]
        described = op.attributes["arg_attrs"] if "arg_attrs" in op.attributes else [()] * len(block.arguments)
        args = []
        for argument, attributes in zip(block.arguments, described):
            attrs = _attrs((attribute.name, attribute.attr) for attribute in attributes)
            args.append(_located(op, _value, argument.type, attrs.pop("layout", ""), attrs))
        functions[op.attributes["sym_name"].value] = body = _block(block, args, {})
        body.attrs = _attrs(op.attributes.items())
    described = _attrs(module.attributes.items())
    return Module(functions, _located(module, _target_of, described.get("target", {})), described.get("options", {}))


def _target_of(fields: dict[str, Any]) -> Target:
    """What the IR does not say is as in the default target."""
    default = Target()
    parts = {name: replace(getattr(default, name), **fields.get(name, {})) for name in ("gpu", "cpu", "tuning")}
    return replace(default, **fields | parts)


def _located(op: ir.Operation, function: Any, *args: Any) -> Any:
    try:
        return function(*args)
    except (ValueError, SyntaxError, AttributeError, TypeError) as error:
        raise InvalidIR(f"{_source(op) or 'input'}: '{op.name}': {error}") from None


def _source(op: ir.Operation) -> Source | None:
    location = op.location
    if not hasattr(location, "filename"):
        return None
    return Source(unquote(location.filename, errors="surrogateescape"), location.start_line)


def _attrs(attributes: Any) -> dict[str, Any]:
    def plain(attribute: Any) -> Any:
        if isinstance(attribute, ir.DenseI64ArrayAttr):
            return tuple(attribute)
        if isinstance(attribute, ir.DictAttr):
            return {each.name: plain(each.attr) for each in attribute}
        if isinstance(attribute, ir.ArrayAttr):
            return tuple(map(plain, attribute))
        return getattr(attribute, "value", True)

    return {name.removeprefix("fusecut."): plain(value) for name, value in attributes if name.startswith("fusecut.")}


def _value(type_: ir.Type, layout: str, attrs: dict[str, Any] | None = None) -> Value:
    parsed, kind = _described(type_, layout)
    return Value(parsed or kind, kind, attrs)


@lru_cache(maxsize=4096)
def _described(type_: ir.Type, layout: str) -> tuple[Layout | None, str]:
    """A value's layout, if it has one, and its kind. Equal layouts are one object, and share what it derives."""
    text = str(type_)
    if text == "!fusecut.rng":
        return Layout.parse(layout, (2,), torch.int64), "rng"
    if text == "!fusecut.journal":
        return graph.new_journal().layout, "journal"
    if not text.startswith("!torch.vtensor"):
        kind = text.removeprefix("!torch.")
        return None, kind if kind in ("int", "float", "bool") else "any"
    match = re.fullmatch(r"!torch\.vtensor<\[(.*)\],(.*)>", text)
    if not match:
        raise ValueError(f"{text} has no rank")
    sizes = match[1].split(",") if match[1] else []
    if "?" in sizes and "sizes" not in layout:
        raise ValueError(f"{text} needs its sizes in 'fusecut.layout'")
    parsed = Layout.parse(layout, [int(size) for size in sizes if size != "?"], _DTYPES.get(match[2], torch.bits8))
    if len(sizes) != parsed.rank or any(size not in ("?", str(known)) for size, known in zip(sizes, parsed.sizes)):
        raise ValueError(f"{text} does not have the sizes in 'fusecut.layout'")
    return parsed, "tensor"


def _literal(op: ir.Operation, operands: list[Any]) -> Any:
    if op.name == "torch.prim.ListConstruct":
        return operands
    if op.name == "fusecut.size":
        return expr.parse(op.attributes["fusecut.expr"].value)
    if op.name == "torch.constant.none":
        return None
    value = op.attributes["value"].value
    return torch.device(value) if op.name == "torch.constant.device" else value


def _with_enums(overload: Any, args: list[Any]) -> list[Any]:
    if isinstance(overload, str):
        return args
    if len(args) != len(enums := _enums(overload)):
        raise ValueError(f"{len(args)} operands do not fit {overload._schema}")
    return [members.get(arg, arg) if type(arg) is int else arg for members, arg in zip(enums, args)]


@cache
def _enums(overload: Any) -> list[dict[int, Any]]:
    """For each argument of an op, what its integer codes stand for."""
    types = (graph.type_name(each.real_type) for each in overload._schema.arguments)
    return [{code: member for member, code in ENUM_CODES.get(name, {}).items()} for name in types]


def _node(op: ir.Operation, args: list[Any], values: dict[ir.Value, Any]) -> Node:
    attrs = _attrs(op.attributes.items())
    types = flat_types(op.results)
    layouts = attrs.pop("layout", [""] * len(types))
    if isinstance(layouts, str) or len(layouts) != len(types):
        raise ValueError("'fusecut.layout' needs a list with one entry for each result")
    results = [_value(type_, layout) for type_, layout in zip(types, layouts)]
    target = target_named(full_name(op))
    body = None
    if target in graph.WITH_BODIES:
        body = _block(op.regions[0].blocks[0], [arg.twin() for arg in args], values)
    own = len(args) - 2 * bool(attrs.get(attr.JOURNALED))
    args[:own] = _with_enums(target_named(attrs[attr.OP]) if target == graph.UPDATE else target, args[:own])
    return Node(target, args, results, attrs, _source(op), body)


def _block(block: ir.Block, args: list[Value], values: dict[ir.Value, Any]) -> Graph:
    values.update(zip(block.arguments, args))
    *ops, terminator = (op.operation for op in block.operations)
    nodes = []
    for op in ops:
        operands = _operands(op, values)
        if op.name == CAST:
            _bind(op, operands, values)
        elif op.name.startswith(LITERALS):
            values[op.result] = _located(op, _literal, op, operands)
        else:
            nodes.append(_located(op, _node, op, operands, values))
            _bind(op, nodes[-1].results, values)
    return Graph(args, nodes, _operands(terminator, values))


def _operands(op: ir.Operation, values: dict[ir.Value, Any]) -> list[Any]:
    """What an op's operands stand for, with a tuple's members in its place."""
    found = (values[operand] for operand in op.operands)
    return [member for value in found for member in (value if type(value) is tuple else (value,))]


def _bind(op: ir.Operation, results: list[Any], values: dict[ir.Value, Any]) -> None:
    is_packed = len(op.results) == 1 and isinstance(op.result.type, ir.TupleType)
    values.update(zip(op.results, [tuple(results)] if is_packed else results))
