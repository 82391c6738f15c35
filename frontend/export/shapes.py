"""`dynamic_shapes`: which sizes may vary, and what the exported module must check about them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.export import Dim

from fusecut.codegen.standalone.errors import ExportError
from fusecut.codegen.standalone.text import Comparison, Requirement
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Value
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api.dynamo import mark_dynamic, maybe_mark_dynamic
from fusecut.frontend.torch_api.tensors import pytree

_PREDICATES = {"==": "eq", "!=": "ne", "<": "slt", "<=": "sle", ">": "sgt", ">=": "sge"}
# PyTorch traces a varying size as if it were never 0 or 1.
_SMALLEST_TRACED = 2


class Varying(NamedTuple):
    tensor: Tensor
    dim: int
    least: int
    most: int | None


def mark_varying(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> list[Varying]:
    """Tells Dynamo about the sizes that `dynamic_shapes` names. It follows the arguments, as in `torch.export`."""
    given: Any = [*args, *kwargs.values()]
    if isinstance(dynamic_shapes, Mapping):
        names = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
        given = dict(zip(names, args)) | dict(kwargs)
    return [each for tensor, dim, spec in _dims(given, dynamic_shapes) if (each := _mark(tensor, dim, spec))]


def _dims(given: Any, spec: Any) -> Iterator[tuple[Tensor, int, Any]]:
    if spec is None:
        return
    if isinstance(given, Tensor) and isinstance(spec, Mapping | list | tuple):
        for dim, each in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if not isinstance(dim, int) or not -given.dim() <= dim < given.dim():
                raise ValueError(f"dynamic_shapes names dimension {dim!r} of a tensor with {given.dim()}")
            yield given, dim % given.dim(), each
    elif isinstance(given, Mapping) and isinstance(spec, Mapping) and spec.keys() <= given.keys():
        for name, each in spec.items():
            yield from _dims(given[name], each)
    elif isinstance(given, list | tuple) and isinstance(spec, list | tuple) and len(given) == len(spec):
        for pair in zip(given, spec):
            yield from _dims(*pair)
    else:
        shapes = pytree.tree_map_only(Tensor, lambda tensor: f"tensor{list(tensor.shape)}", given)
        raise ValueError(f"dynamic_shapes has {spec!r} where the arguments have {shapes!r}")


def _mark(tensor: Tensor, dim: int, spec: Any) -> Varying | None:
    if spec is None or spec == Dim.STATIC or isinstance(spec, int):
        return None
    if not isinstance(spec, str | Dim | type(Dim.AUTO)):
        raise ValueError(f"dynamic_shapes needs a name or a torch.export.Dim for each dimension, not {spec!r}")
    if getattr(spec, "type", None) == Dim.AUTO.type:
        maybe_mark_dynamic(tensor, dim)
    elif tensor.shape[dim] < _SMALLEST_TRACED:
        raise ValueError(f"a size that varies needs an example of at least 2, not {tensor.shape[dim]}")
    else:
        mark_dynamic(tensor, dim)
    least, most = getattr(spec, "min", None), getattr(spec, "max", None)
    return Varying(tensor, dim, int(least or _SMALLEST_TRACED), int(most) if isinstance(most, int) else None)


def requirements(varying: Sequence[Varying], args: Mapping[int, Value], examples: Examples) -> list[Requirement]:
    """The user's bounds and tracing's guards. `args` has the argument of each input, by the tensor's id."""
    found, places = [], dict[str, str]()
    for tensor, dim, least, most in varying:
        size, place = args[id(tensor)].layout.sizes[dim], f"dimension {dim} of {args[id(tensor)].attrs['name']}"
        if not isinstance(size, int):
            places.setdefault(str(size), place)
            found.append(Requirement((Comparison("sge", size, least),), f"{place} must be at least {least}"))
            if most is not None:
                found.append(Requirement((Comparison("sle", size, most),), f"{place} must be at most {most}"))
    if unread := expr.symbols(*(size for arg in args.values() for size in arg.layout.sizes)) - places.keys():
        raise ExportError(f"cannot export the varying size {min(unread)}: no input has a dimension of just that size")

    shape_env = examples.fake_mode.shape_env
    names = {symbol: sympy.Symbol(f"({places.get(name, name)})") for symbol, name in examples.symbols.items()}
    for guard in dict.fromkeys(guard.expr.xreplace(shape_env.replacements) for guard in shape_env.guards):
        for clause in sympy.And.make_args(sympy.to_cnf(shape_env.replace(guard))):
            if clause != sympy.true:
                with sympy.evaluate(False):
                    message = f"the module was traced for sizes with {clause.xreplace(names)}"
                comparisons = tuple(_comparison(part, examples, message) for part in sympy.Or.make_args(clause))
                found.append(Requirement(comparisons, message))
    return found


def _comparison(relation: Any, examples: Examples, message: str) -> Comparison:
    if relation.is_Relational:
        left, right = (examples.size_of_formula(side) for side in relation.args)
        if left is not None and right is not None:
            return Comparison(_PREDICATES[relation.rel_op], left, right)
    raise ExportError(f"cannot export with these dynamic shapes: {message}, which it could not check")
