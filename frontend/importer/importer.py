"""Imports a functional FX graph as a function of the IR, with strides, size symbols, source lines and origins."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusecut.dialects.dtypes import KERNEL_DTYPES
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Graph, Module, Value
from fusecut.dialects.mlir.writer import is_literal
from fusecut.dialects.target import Target
from fusecut.frontend.graphs.joint_graph import backward_nodes, is_tangent, outputs_of
from fusecut.frontend.graphs.sources import source_of
from fusecut.frontend.importer import control_flow, eager_dropout, markers, mutating_calls
from fusecut.frontend.importer.builder import Appender, plain
from fusecut.frontend.importer.decompose import Decomposer
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.importer.reach import note_reach
from fusecut.frontend.torch_api.tensors import OperatorBase, OpOverload, disable_current_modes
from fusecut.pipelines.options import Options

aten = torch.ops.aten
_POLICIES = attr.DECLARED[attr.POLICY].choices
_PASSING_ON = (operator.getitem, aten._unsafe_view.default, markers.TIED)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def import_module(
    gm: fx.GraphModule, examples: Examples, options: Options, target: Target, forward_outputs: int | None = None
) -> Module:
    """`@forward` and what it calls. With `forward_outputs`, `@joint`, whose other outputs are gradients."""
    decomposer = Decomposer(examples, options, target)
    known = _specialized_symbols(examples)

    def import_body(body: fx.GraphModule, path: int, is_gradient: bool) -> Graph:
        placeholders, outputs = body.graph.find_nodes(op="placeholder"), outputs_of(body)
        importer = _Importer(body, decomposer, callees, placeholders[path])
        if not is_gradient:
            return importer.function(outputs, None, [])
        # A region's gradient returns one entry for each operand of forward, and then forward's results.
        gradients, results = outputs[: path + 1], outputs[path + 1 :]
        return importer.function([*results, *gradients], len(results), placeholders[path + 1 :])

    callees = control_flow.Callees(examples, import_body)
    tangents = list(filter(is_tangent, gm.graph.find_nodes(op="placeholder")))
    importer, outputs = _Importer(gm, decomposer, callees, None), outputs_of(gm)
    function = importer.function(outputs, forward_outputs, tangents)
    if _specialized_symbols(examples) != known:  # the ops before that happened still have the symbol
        return import_module(gm, examples, options, target, forward_outputs)
    if len(tangents) > 1:
        note_reach(function, gm.graph, importer.imported, outputs[forward_outputs:])
    functions = {"forward" if forward_outputs is None else "joint": function, **callees.functions}
    return Module(functions, target, options.as_attributes())


def _specialized_symbols(examples: Examples) -> int:
    """Tracing a view or a decomposition can add a guard that fixes a size."""
    shape_env = getattr(examples.fake_mode, "shape_env", None)
    return len(shape_env.replacements) if shape_env else 0


def _restore_checkpoints(joint: fx.Graph) -> None:
    """PyTorch writes an op with a symbolic float anew, and the new ops forget the checkpoint that they are in."""
    previous, new = None, list[fx.Node]()
    for node in joint.nodes:
        if "partitioner_tag" not in node.meta and "recompute" not in node.meta:
            new.append(node)
            continue
        if (checkpoint := node.meta.get("ac_graph_id")) is not None and checkpoint == previous:
            for each in new:
                each.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=checkpoint)
        previous, new = checkpoint, []


class _Importer:
    def __init__(
        self, gm: fx.GraphModule, decomposer: Decomposer, callees: control_flow.Callees, path: fx.Node | None
    ) -> None:
        self.gm, self.examples, self.decomposer, self.callees, self.path = (
            gm,
            decomposer.examples,
            decomposer,
            callees,
            path,
        )
        self.builder = Appender(self.examples)
        self.scopes = control_flow.Scopes(self.builder)
        self.is_joint = False
        self.backward: set[fx.Node] = set()
        self.imported: dict[fx.Node, Any] = {}
        # Arithmetic on numbers is redone in the half that needs it, rather than saved.
        self.arithmetic: dict[tuple[fx.Node, bool], Value] = {}

    def function(self, outputs: list[Any], forward_outputs: int | None, tangents: list[fx.Node]) -> Graph:
        if forward_outputs is not None:
            self.is_joint, self.backward = True, backward_nodes(self.gm, outputs[:forward_outputs], tangents)
            _restore_checkpoints(self.gm.graph)
        args = [self.argument(node) for node in self.gm.graph.find_nodes(op="placeholder")]
        for node in self.gm.graph.nodes:
            if node.op in ("get_attr", "call_function"):
                self.builder.attrs, self.builder.source = self.attributes(node), source_of(node.stack_trace)
                self.imported[node] = self.constant(node) if node.op == "get_attr" else self.call(node)
        self.builder.attrs = {}
        outputs = [self.output(output) for output in outputs]
        attrs = {} if forward_outputs is None else {attr.FORWARD_OUTPUTS: forward_outputs}
        return Graph(args, self.builder.nodes, outputs, attrs)

    def argument(self, node: fx.Node) -> Value:
        example = node.meta.get("val")
        value = Value("int") if node is self.path else self.examples.value(example)
        self.builder.known[value] = example
        size = self.examples.size(example) if isinstance(example, torch.SymInt) else None
        if node in self.backward:
            value.attrs[attr.ROLE] = signature.TANGENT
        elif isinstance(size, Expr) and str(size) in self.examples.sym_ints:
            value.attrs[attr.SIZE] = str(size)
        self.imported[node] = value if size is None else size
        return value

    def output(self, output: Any) -> Any:
        found = self.lookup(output) if isinstance(output, fx.Node) else output
        return found if isinstance(found, Value) or is_literal(found) else self.builder.constant(found, found)

    def attributes(self, node: fx.Node) -> dict[str, Any]:
        if node in self.backward:
            return {attr.ORIGIN: "backward"}
        attrs: dict[str, Any] = {}
        if (policy := node.meta.get("recompute")) is not None and self.is_joint:
            name = getattr(policy, "name", "").lower()
            name = "offload" if "offload" in name else name
            attrs[attr.POLICY] = name if name in _POLICIES else "must_save"
            if node.meta.get("ac_graph_id") is not None:
                attrs[attr.CHECKPOINT] = node.meta["ac_graph_id"]
        return attrs

    def constant(self, node: fx.Node) -> Any:
        found = operator.attrgetter(node.target)(self.gm)
        if isinstance(found, torch.Tensor):
            return self.builder.constant(found, node.meta.get("val", found))
        return getattr(found, "real_obj", found)

    def literal(self, node: Any) -> Any:
        """The number that a tensor was made from, as by `torch.tensor(2)` or `x[0] = 2`."""
        found: Any = operator.attrgetter(node.target)(self.gm) if node.op == "get_attr" else None
        if type(found) is not torch.Tensor or found.dim() or found.is_meta or found.dtype not in KERNEL_DTYPES:
            return None
        with disable_current_modes():
            return found.item()

    def lookup(self, node: fx.Node) -> Any:
        if self.imported[node] is not node:
            return self.imported[node]
        key = node, attr.ORIGIN in self.builder.attrs
        if key not in self.arithmetic:
            self.arithmetic[key] = self.builder.call(node.target, *self.arguments(node), node.meta["val"])
        return self.arithmetic[key]

    def arguments(self, node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = plain(fx.node.map_arg((node.args, node.kwargs), self.lookup))
        return list(args), kwargs

    def call(self, node: fx.Node) -> Any:
        target, example = node.target, node.meta.get("val")
        if target is operator.getitem and not isinstance(whole := self.lookup(node.args[0]), Value):
            return whole[node.args[1]]
        if target is aten._assert_tensor_metadata.default:  # tracing has checked it
            return None
        if isinstance(example, _NUMBERS):
            size = self.examples.size(example) if isinstance(example, torch.SymInt) else None
            is_arithmetic = all(not isinstance(n.meta.get("val"), torch.Tensor) for n in node.all_input_nodes)
            if size is not None and (is_arithmetic or getattr(target, "namespace", None) == "aten"):
                return size
            if is_arithmetic and not isinstance(target, OperatorBase):
                return node
        if target is aten.lift_fresh_copy.default and (number := self.literal(node.args[0])) is not None:
            return self.builder.op(aten.full.default, [[], number, example.dtype, None, example.device, None], example)
        args, kwargs = self.arguments(node)
        if target is aten.copy_.default and args[0].node is None:
            return self.write_back(node, *args[:2])
        if target in (markers.SITE, markers.ENTER, markers.LEAVE):
            return self.scopes.mark(target, args, example)
        if target is markers.TIED:
            return self.builder.same(args[0], example)
        if target in (aten.detach.default, aten.alias.default) and control_flow.is_path(self.builder, args[0]):
            return args[0]
        if target is aten.native_dropout.default and (results := self.eager_dropout(args, example)):
            return results
        if isinstance(target, OpOverload):
            # What a draw gives must not depend on its neighbours.
            alone = torch.Tag.nondeterministic_seeded not in target.tags and self.is_alone(node)
            return self.decomposer.emit(self.builder, target, args, kwargs, example, alone)
        if (results := self.callees.emit(self.builder, target, args, example)) is not None:
            return results
        args, kwargs = control_flow.without_paths(self.builder, (args, kwargs))
        return mutating_calls.emit(self.builder, target, args, kwargs, example)

    def eager_dropout(self, args: list[Any], example: Any) -> Any:
        """Keeps the op, and tells thread-rng how eager's kernel would draw it."""
        # A region that runs again would need a journal for eager's numbers, and lose its CUDA graph.
        is_wanted = self.decomposer.options.eager_random or (self.decomposer.target.has_generator and self.path is None)
        if not is_wanted or (mapping := eager_dropout.mapping_for(*args)) is None:
            return None
        self.builder.attrs |= mapping._asdict()
        return self.builder.op(aten.native_dropout.default, args, example)

    def write_back(self, node: fx.Node, argument: Value, source: Value) -> Value:
        if argument.layout.opaque is None and not _is_updated_copy(source, argument):
            source = self.builder.update(aten.copy_.default, [argument, source, False], self.builder.example(argument))
        self.builder.add(graph.WRITE_BACK, [argument, source], [])
        # Write-backs run last, so only the caller finds the new value in the argument.
        is_read = any(user.op != "output" and user.target is not aten.copy_.default for user in node.users)
        return source if is_read else argument

    def is_alone(self, node: fx.Node) -> bool:
        """Whether no op next to this one, in its half, could share a kernel with it."""
        seen, stack = {node}, [(node, True), (node, False)]
        while stack:
            top, forwards = stack.pop()
            for other in top.users if forwards else top.all_input_nodes:
                if other in seen or other.op != "call_function" or (other in self.backward) != (node in self.backward):
                    continue
                seen.add(other)
                if other.target in _PASSING_ON or getattr(other.target, "is_view", False):
                    stack.append((other, forwards))
                elif self.decomposer.may_fuse(other.target):
                    return False
        return True


def _is_updated_copy(value: Value, argument: Value) -> bool:
    """Whether `value` is `argument` after some mutations, which can then all happen in place."""
    if value.root.node is None or not value.layout.addresses_like(argument.layout):
        return False
    while value.offset == 0 and all(v.layout.extent == argument.layout.extent for v in (value, value.root)):
        if value.root is argument or (node := value.root.node) is None:
            return value.root is argument
        updates = (0,) if node.target == graph.UPDATE else node.attrs.get(attr.UPDATES)
        if not updates or (position := updates[node.results.index(value.root)]) < 0:
            return False
        value = graph.leaves(node.args)[position]
    return False
