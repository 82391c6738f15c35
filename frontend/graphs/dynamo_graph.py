"""Reading, copying and extending a graph from Dynamo, whose ops are Python-level calls and may work in place."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.torch_api.dynamo import LazyGraphModule
from fusecut.frontend.torch_api.tensors import FakeTensor, enable_python_dispatcher

_TORCH_MODULES = ("torch", "torch.nn.functional", "torch.functional", "torch._C._nn", "_operator", "math")

# Each element of the result comes from the same position of the broadcast operands.
ELEMENTWISE = frozenset(
    """
    add sub mul div truediv floordiv mod neg abs eq ne lt le gt ge and_ or_ xor invert logical_and logical_or
    logical_not bitwise_and bitwise_or bitwise_not __and__ __or__ __invert__ __eq__ __ne__ where masked_fill clamp
    minimum maximum to bool int long float half bfloat16 type contiguous clone detach
    """.split()  # noqa: SIM905
)
# Deterministic, free of effects and no dearer than a pass over their operands and result.
CHEAP = ELEMENTWISE | frozenset(
    """
    arange ones zeros full eye tensor scalar_tensor new_ones new_zeros new_full ones_like zeros_like full_like tril triu
    getitem view reshape expand expand_as broadcast_to unsqueeze squeeze transpose permute flatten narrow repeat
    repeat_interleave cat stack pad flip roll diff cumsum all any sum min max pow type_as size sym_max sym_min
    """.split()  # noqa: SIM905
)
# In a node's `meta`: the examples of removed ops whose results were this node itself in eager, but copies when traced.
SAME_STORAGE = "fusecut_same_storage"


def called(node: fx.Node) -> str:
    """The name of whatever function or method a node calls, if any."""
    return getattr(node.target, "__name__", str(node.target)) if node.op in ("call_method", "call_function") else ""


def op_name(node: Any) -> str:
    """`called` for a tensor method, or one of PyTorch's or Python's functions without `out=`. Otherwise empty."""
    if not isinstance(node, fx.Node) or node.kwargs.get("out") is not None:
        return ""
    is_method = node.op == "call_method" and hasattr(Tensor, node.target)
    is_known = is_method or getattr(node.target, "__module__", None) in _TORCH_MODULES
    return called(node) if is_known else ""


def example(arg: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo saw for a node. A constant stands for itself."""
    return arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def is_plain(value: Any) -> bool:
    """Whether an example is an ordinary strided tensor, whose sizes do not depend on data."""
    if not isinstance(value, FakeTensor) or value.layout != torch.strided or value.is_nested:
        return False
    return all(hint(size) is not None for size in value.shape)


def hint(number: Any) -> Any:
    """The value that a number had while it was traced, without adding a guard. None if it depends on data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def same(left: Any, right: Any) -> bool:
    """Whether two sizes, or sequences of them, are equal whatever the symbols are. Adds no guard."""
    if isinstance(left, tuple | list):
        return len(left) == len(right) and all(map(same, left, right))
    return bool(fx.experimental.symbolic_shapes.statically_known_true(left == right))


def same_strides(left: Tensor, right: Tensor) -> bool:
    return all(same(size, 1) or same(a, b) for size, a, b in zip(left.shape, left.stride(), right.stride()))


def call(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    """Runs the node's op on the given values of its operands."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def call_on_examples(node: fx.Node, instead: Mapping[fx.Node, Any] | None = None) -> Any:
    tensors = [value for value in map(example, node.all_input_nodes) if is_plain(value)]
    if not tensors:
        return call(node, example)
    with tensors[0].fake_mode, enable_python_dispatcher(), torch.enable_grad():
        return call(node, lambda operand: (instead or {}).get(operand, example(operand)))


def emit(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call of a function, or of the method of that name, with its example and the source line of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
    node.meta = before.meta | {"example_value": call_on_examples(node)}
    return node


def erase_unused(nodes: Iterable[fx.Node], also: Iterable[fx.Node] = ()) -> None:
    """Erases those of `nodes` and their producers that nothing uses and that are cheap ops or in `also`."""
    allowed, erased, stack = set(also), set(), list(nodes)
    while stack:
        node = stack.pop()
        if node not in erased and not node.users and (node in allowed or op_name(node) in CHEAP):
            stack += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


def bodies_of(node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs that a higher-order op runs."""
    names = [operand.target for operand in node.all_input_nodes if operand.op == "get_attr"]
    found = (operator.attrgetter(name)(node.graph.owning_module) for name in names)
    return [body for body in found if isinstance(body, fx.GraphModule)]


def with_bodies(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """A graph and all its subgraphs."""
    return [module for module in gm.modules() if isinstance(module, fx.GraphModule)]


def state_of(gm: fx.GraphModule) -> list[Tensor]:
    """The tensors that the graph holds, such as an optimizer's. AOTAutograd passes them before the inputs."""
    named = (*gm.named_parameters(remove_duplicate=False), *gm.named_buffers(remove_duplicate=False))
    return [tensor for _, tensor in named]


def copy_of(module: fx.GraphModule, made: dict[fx.GraphModule, fx.GraphModule] | None = None) -> fx.GraphModule:
    """A copy with graphs of its own, and all that Dynamo attached for AOTAutograd. A shared subgraph stays shared."""
    made = {} if made is None else made
    if module in made:
        return made[module]
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].name = node.name
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    kind = LazyGraphModule if isinstance(module, LazyGraphModule) else fx.GraphModule
    copy = made[module] = kind(module, graph)
    copy.meta.update(module.meta)
    for name in vars(module).keys() - vars(copy).keys() - {"forward"}:
        setattr(copy, name, getattr(module, name))
    for name, child in list(copy._modules.items()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_of(child, made))
    return copy


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` without gaps, with its dimensions in this order from outermost to innermost in memory."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def extent_of(tensor: Tensor) -> Any:
    """Elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def may_have_gaps(tensor: Tensor) -> bool:
    return not same(extent_of(tensor), tensor.numel())
