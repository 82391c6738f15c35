"""Replaces an op by its decomposition, if every piece of that can be fused.

A decomposition is traced once for each combination of layouts and scalar arguments, and copied from then on. Its
results get the dtypes and strides that the op itself would give.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fusecut.dialects import facts
from fusecut.dialects.facts import Kind
from fusecut.dialects.ir import expr, graph
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Graph, Node, Value, frozen, leaves, remap
from fusecut.dialects.mlir.writer import is_literal
from fusecut.dialects.target import Target
from fusecut.frontend import decompositions
from fusecut.frontend.importer.builder import Appender, in_schema_order, is_native
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api.tensors import OpOverload, TorchDispatchMode, enable_python_dispatcher, pytree
from fusecut.pipelines.options import Options
from fusecut.runtime.torch_api import DisableAutocast


class _Declined(Exception):
    """The decomposition cannot be used for these arguments."""


class Decomposer:
    def __init__(self, examples: Examples, options: Options, target: Target) -> None:
        self.examples, self.options, self.target = examples, options, target
        self.traced: dict[tuple, Graph | None] = {}
        self.active: set[Any] = set()

    def may_fuse(self, target: Any) -> bool:
        if fact := facts.FACTS.get(target):
            return fact.kind not in (Kind.LIBRARY, Kind.ALLOCATION)
        if not isinstance(target, OpOverload):
            return False
        return is_native(target) or decompositions.rule_for(target) is not None

    def emit(
        self, builder: Appender, op: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any, alone: bool = False
    ) -> Any:
        """Appends `op` or its pieces. `alone` says that there is nothing around it to fuse them with."""
        args = in_schema_order(op, args, kwargs)
        rule = None if op in self.active else decompositions.rule_for(op, is_native(op))
        if rule is None or not all(map(_is_described, leaves(args))) or (alone and self._prefers_pytorch(op, args)):
            return builder.op(op, args, example)
        is_foreach = op._schema.name.startswith("aten::_foreach_")
        calls = list(_one_by_one(args, example)) if is_foreach else [(args, example)]
        traces = [self._pieces(op, rule, *call) for call in calls]
        if None in traces:
            return builder.op(op, args, example)
        results = [self._copy(builder, pieces, *call) for pieces, call in zip(filter(None, traces), calls)]
        return [result for (result,) in results] if is_foreach else results[0]

    def _pieces(self, op: Any, rule: Callable[..., Any], args: list[Any], example: Any) -> Graph | None:
        key = op, frozen(args, lambda value: value.layout.at(0))
        if key not in self.traced:
            self.traced[key] = self._trace(op, rule, args, example)
        return self.traced[key]

    def _copy(self, builder: Appender, pieces: Graph, args: list[Any], example: Any) -> Any:
        mapping = dict(zip(pieces.args, (leaf for leaf in leaves(args) if isinstance(leaf, Value))))
        for piece in pieces.nodes:
            builder.nodes.append(node := piece.copy(mapping))
            node.attrs.update(builder.attrs)
            node.source = builder.source
        found, structure = pytree.tree_flatten(example)
        results = remap(pieces.outputs, mapping)
        builder.known.update((result, each) for result, each in zip(results, found) if result is not None)
        return pytree.tree_unflatten(results, structure)

    def _prefers_pytorch(self, op: Any, args: list[Any]) -> bool:
        """Whether one call of PyTorch's kernel is likely to be as fast as a kernel made of the pieces."""
        if self.options.fuse_single_ops or op in decompositions.WORTHWHILE_ALONE:
            return False
        layouts = [leaf.layout for leaf in leaves(args) if isinstance(leaf, Value)]
        if "norm_backward" in str(op) and len({each.dtype for each in layouts}) > 1 and not layouts[0].is_cuda:
            return False  # tracing gives the statistics the input's dtype, which the CPU's kernel refuses
        tuning = self.target.tuning
        chunk_bytes = tuning.row_chunk_bytes // (1 if self.options.memory_budget is None else tuning.chunk_shrink**2)
        if any(each.nbytes > chunk_bytes for each in layouts):  # `tile` needs the pieces
            return False
        return not any(each.is_cuda and expr.example(each.numel) >= tuning.min_single_op_elements for each in layouts)

    def _trace(self, op: Any, rule: Callable[..., Any], args: list[Any], example: Any) -> Graph | None:
        tracer = _Tracer(self)
        given = pytree.tree_map(tracer.argument, args)
        keywords = {argument.name: arg for argument, arg in zip(op._schema.arguments, given) if argument.kwarg_only}
        self.active.add(op)
        try:
            with self.examples.fake_mode, enable_python_dispatcher(), DisableAutocast(), torch.no_grad():
                with tracer:
                    results = rule(*given[: len(given) - len(keywords)], **keywords)
                if results is NotImplemented:
                    return None
                outputs = tracer.outputs(pytree.tree_leaves(results), pytree.tree_leaves(example))
        except (_Declined, GuardOnDataDependentSymNode, RuntimeError, TypeError, ValueError, AssertionError):
            return None  # PyTorch's decompositions reject some arguments that its kernels accept
        finally:
            self.active.remove(op)
        live = graph.producers(output.node for output in outputs if output and output.node)
        nodes = [node for node in tracer.builder.nodes if node in live]
        return Graph(tracer.args, nodes, outputs) if all(map(self._is_acceptable, nodes)) else None

    def _is_acceptable(self, piece: Node) -> bool:
        if facts.kind_of(piece) is Kind.RANDOM:
            return not self.options.eager_random
        if piece.target == torch.ops.aten.cumsum.default:  # PyTorch's own kernels count a mask with a separate scan too
            return not piece.result.layout.dtype.is_floating_point
        return piece.is_view or facts.kind_of(piece) is Kind.ALLOCATION or facts.why_not_fusable(piece) is None


def _one_by_one(args: list[Any], examples: Sequence[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """A `_foreach_` call on lists of one, so that tensors of the same layout share a trace."""
    for number, example in enumerate(examples):
        yield [[arg[number]] if isinstance(arg, list | tuple) else arg for arg in args], [example]


def _is_described(arg: Any) -> bool:
    return arg.layout is not None and arg.layout.opaque is None if isinstance(arg, Value) else is_literal(arg)


class _Tracer(TorchDispatchMode):
    def __init__(self, decomposer: Decomposer) -> None:
        super().__init__()
        self.decomposer, self.examples = decomposer, decomposer.examples
        self.builder = Appender(self.examples)
        self.args: list[Value] = []
        # By the id of a fake tensor, which `builder.known` keeps alive.
        self.values: dict[int, Value] = {}

    def argument(self, arg: Any) -> Any:
        if not isinstance(arg, Value):
            return self.examples.sym_int(arg) if isinstance(arg, Expr) else arg
        example = self.examples.tensor(arg.layout)
        self.args.append(self.builder.new(example))
        self.values[id(example)] = self.args[-1]
        return example

    def operand(self, arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            return arg
        found = self.examples.size(arg) if isinstance(arg, torch.SymInt) else self.values.get(id(arg))
        if found is None:
            raise _Declined
        return found

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            raise _Declined
        if not any("Tensor" in str(result.type) for result in op._schema.returns):
            if not op._schema.returns or torch.Tag.data_dependent_output in op.tags:
                raise _Declined
            return op(*args, **kwargs)
        if not is_native(op) and decompositions.rule_for(op) is None:
            with self:
                if (composed := op.decompose(*args, **kwargs)) is NotImplemented:
                    raise _Declined
            return composed
        example = op(*args, **kwargs)
        operands, keywords = pytree.tree_map(self.operand, (args, kwargs))
        results = self.decomposer.emit(self.builder, op, operands, keywords, example)
        self.values.update(zip(map(id, pytree.tree_leaves(example)), pytree.tree_leaves(results)))
        return example

    def outputs(self, results: list[Any], expected: list[Any]) -> list[Value | None]:
        if len(results) != len(expected):
            raise _Declined
        owners: set[Value] = set(self.args)
        return [self.output(result, example, owners) for result, example in zip(results, expected)]

    def output(self, result: Any, example: Any, owners: set[Value]) -> Value | None:
        """`result` in memory of its own, laid out as `example` is."""
        if not isinstance(example, torch.Tensor):
            if example is not None:
                raise _Declined
            return None
        wanted = self.examples.layout(example)
        if wanted.opaque is None and (wanted.numel == 0 or result is None):
            args = [list(wanted.sizes), list(wanted.strides), wanted.dtype, None, example.device, None]
            return self.builder.add(torch.ops.aten.empty_strided.default, args, [Value(wanted)]).result
        value = self.operand(result)
        if wanted.opaque is not None or (value.layout.sizes, value.layout.device) != (wanted.sizes, wanted.device):
            raise _Declined
        is_whole = value.root not in owners and value.offset == 0 and value.root.layout.numel == wanted.numel
        if not is_whole or not value.layout.addresses_like(wanted):
            value = self.builder.copy(value, wanted)
        owners.add(value.root)
        return value
