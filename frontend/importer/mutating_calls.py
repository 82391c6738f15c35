"""Higher-order ops and other Python callables. The functional wrappers of mutations become calls that update."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Value
from fusecut.frontend.errors import Uncompilable
from fusecut.frontend.importer.builder import Appender, strided_view
from fusecut.frontend.torch_api.aot import auto_functionalize, triton_kernel_wrap
from fusecut.frontend.torch_api.tensors import OpOverload, enable_python_dispatcher, pytree


def emit(builder: Appender, target: Any, args: list[Any], kwargs: dict[str, Any], example: Any) -> Any:
    if target is auto_functionalize.auto_functionalized and _is_plain_op(args[0]):
        return _mutating_op(builder, args[0], kwargs, example)
    is_second_version = target is auto_functionalize.auto_functionalized_v2
    if is_second_version and _is_plain_op(args[0]) and _are_strided(kwargs.get("_all_bases")):
        return _mutating_op_on_bases(builder, args[0], kwargs, example)
    if target is triton_kernel_wrap.triton_kernel_wrapper_functional:
        return _triton_kernel(builder, kwargs, example)
    if target is torch.ops.higher_order.with_effects:
        return builder.call(target, args, kwargs, example, name=str(args[1]), effect=True)
    return builder.call(target, args, kwargs, example, effect=example is None or _has_effects(args))


def _is_plain_op(op: Any) -> bool:
    return isinstance(op, OpOverload)


def _are_strided(bases: list[Any] | None) -> bool:
    return bool(bases) and all(isinstance(base, Value) and base.layout.opaque is None for base in bases or ())


def _has_effects(args: list[Any]) -> bool:
    """Whether a subgraph draws random numbers, so that the call must keep its place."""
    roots = [arg for arg in pytree.tree_leaves(args) if isinstance(arg, torch.fx.GraphModule)]
    graphs = [module.graph for root in roots for module in root.modules() if isinstance(module, torch.fx.GraphModule)]
    targets = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    return any(torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) for target in targets)


def _updating(
    builder: Appender,
    mutate: Callable[..., Any],
    written: list[Value],
    rest: Any,
    example: Any,
    name: str,
    **marks: bool,
) -> Any:
    """A call of `mutate(written, rest)`, whose last results are the tensors in `written`."""
    first = len(pytree.tree_leaves(example)) - len(written)
    updated = {first + position: position for position in range(len(written))}
    return builder.call(mutate, [written, rest], {}, example, name=name, updated=updated, **marks)


def _mutating_op(builder: Appender, op: Any, kwargs: dict[str, Any], example: Any) -> Any:
    names, _ = auto_functionalize.get_mutable_args(op)
    mutable, structure = pytree.tree_flatten([kwargs.pop(name, None) for name in names])
    present = [position for position, tensor in enumerate(mutable) if tensor is not None]

    mutate = partial(_call_on_tensors, op, names, pytree.tree_unflatten(list(range(len(mutable))), structure), present)
    first = len(pytree.tree_leaves(example)) - structure.num_leaves
    updated = {first + position: operand for operand, position in enumerate(present)}
    written = [mutable[position] for position in present]
    return builder.call(mutate, [written, kwargs], {}, example, name=str(op), updated=updated)


def _call_on_tensors(
    op: Any, names: list[str], places: Any, present: list[int], written: list[torch.Tensor], rest: dict[str, Any]
) -> Any:
    """`places` numbers the mutable arguments' tensors, of which those in `present` are not None."""
    tensors = pytree.tree_map(dict(zip(present, written)).get, places)
    return op(**rest, **dict(zip(names, tensors))), tensors


def _mutating_op_on_bases(builder: Appender, op: Any, kwargs: dict[str, Any], example: Any) -> Any:
    """The op writes views of some bases, and the wrapper returns the bases."""
    names, types = auto_functionalize.get_mutable_args(op)
    original = dict(kwargs)
    bases = kwargs.pop("_all_bases")
    base_examples = builder.example(bases)
    described = {key: builder.example(kwargs.pop(key)) for key in list(kwargs) if not _is_argument(op, key)}
    views = auto_functionalize.read_view_information_from_args(names, types, described, base_examples)

    def window(view: Any) -> Any:
        if view is None or isinstance(view, list):
            return view and [window(item) for item in view]
        base = base_examples[view.base_index]
        with builder.examples.fake_mode, enable_python_dispatcher():
            part = view.regenerate_view(base_examples)
        layout = builder.examples.layout(part, part.storage_offset() - base.storage_offset())
        layouts.append(layout)
        return (view.base_index,) if part is base else (view.base_index, layout.sizes, layout.strides, layout.offset)

    layouts: list[Any] = []
    windows = {name: window(views[name]) for name in names}
    if any(layout.opaque is not None for layout in layouts):
        return builder.call(auto_functionalize.auto_functionalized_v2, [op], original, example, name=str(op))

    if len({storage_root(base) for base in bases}) < len(bases):
        raise Uncompilable(f"{op} writes two aliases that autograd does not know as views of one tensor")
    # In eager an op reads its own writes through any other argument that shares their storage.
    kwargs = pytree.tree_map_only(Value, lambda value: _as_part(op, value, bases), kwargs)

    return _updating(builder, partial(_call_on_bases, op), bases, (kwargs, windows), example, str(op))


def _call_on_bases(op: Any, written: list[torch.Tensor], rest: tuple[dict[str, Any], dict[str, Any]]) -> Any:
    read = {name: _with_parts(written, arg) for name, arg in rest[0].items()}
    return op(**read, **{name: _window_of(written, where) for name, where in rest[1].items()}), written


def _as_part(op: Any, value: Value, bases: list[Value]) -> Any:
    """`value`, or where it lies in one of the bases. No argument of an op is itself a dict."""
    for number, base in enumerate(bases):
        if value.layout and storage_root(value) is storage_root(base):
            ancestor = value
            while ancestor is not base and ancestor.node and ancestor.node.is_view:
                ancestor = ancestor.node.args[0]
            start, end = value.offset - base.offset, base.layout.extent - value.layout.extent
            is_inside = value.root is base.root and base.layout.is_dense and expr.in_range(start, end + 1, {})
            if ancestor is not base and not is_inside:
                raise Uncompilable(f"{op} reads an alias of what it writes, which is not a view of it")
            return {"part": (number, value.layout.sizes, value.layout.strides, start)}
    return value


def _with_parts(bases: list[torch.Tensor], arg: Any) -> Any:
    if type(arg) is list:
        return [_with_parts(bases, item) for item in arg]
    return _window_of(bases, arg["part"]) if type(arg) is dict else arg


def _is_argument(op: Any, name: str) -> bool:
    return any(argument.name == name for argument in op._schema.arguments)


def _window_of(bases: list[torch.Tensor], where: Any) -> Any:
    if type(where) is not tuple:
        return where and [_window_of(bases, item) for item in where]
    return strided_view(bases[where[0]], *where[1:]) if len(where) > 1 else bases[where[0]]


def _launch(written: list[str], tensors: list[torch.Tensor], launch: dict[str, Any]) -> Any:
    arguments = launch["kwargs"] | dict(zip(written, tensors))
    triton_kernel_wrap.triton_kernel_wrapper_mutation(**launch | {"kwargs": arguments})
    return tensors


def _triton_kernel(builder: Appender, kwargs: dict[str, Any], example: dict[str, torch.Tensor]) -> Any:
    del kwargs["tensors_to_clone"]
    written = [kwargs["kwargs"].pop(name) for name in example]
    kernel = triton_kernel_wrap.kernel_side_table.get_kernel(kwargs["kernel_idx"])
    launch = partial(_launch, list(example))
    name = getattr(kernel, "__name__", None) or getattr(kernel.fn, "__name__", "kernel")
    return _updating(builder, launch, written, kwargs, dict(example), f"triton.{name}", capturable=True)
