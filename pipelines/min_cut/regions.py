"""The part of min-cut that splits repeated regions, each once, and lets the caller's cut decide on every call.

    %y = invoke @region(%x)                     %y = invoke @region(%x)
                                        ->      %y2, %s = invoke @region_forward(%x) {saves}
    %dx = invoke @region_gradient(%x, %g)       %dx = invoke @region_backward(%s, %g)

A gradient function repeats its region's forward, so it is a joint function, and the two calls share their path. The
result and the saved values come from separate calls while the caller is cut: it can then keep one and recompute the
other. Wherever both calls end up in one function, `finish` merges them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusecut.dialects import facts
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, expr, graph, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.pipelines.min_cut import costs

# A joint function -> a module with its forward and backward.
Cut = Callable[[Graph], Module]


def split_regions(module: Module, cut: Cut) -> None:
    splitter = _Splitter(module, cut)
    for name in [name for name in module.functions if name not in module.called()]:
        splitter.visit(name)


def finish(halves: dict[str, Graph], whole: Module) -> Module:
    """A module of `halves`, with a copy of each function of `whole` that they still call."""
    module, callees = whole.with_functions(dict(halves)), whole.functions
    waiting = list(halves.values())
    while waiting:
        _merge_calls(function := waiting.pop())
        for name in (name for node in function.nodes for name in node.callees):
            if name not in module.functions:
                module.functions[name] = callees[name].copy()
                waiting.append(module.functions[name])
    return module


def _path(call: Node) -> Value | None:
    return call.args[call.attrs[attr.PATH]] if call.target == graph.INVOKE and attr.PATH in call.attrs else None


class _Splitter:
    def __init__(self, module: Module, cut: Cut) -> None:
        self.functions, self.target, self.cut = module.functions, module.target, cut
        self.visited: set[str] = set()

    def visit(self, name: str) -> None:
        if name in self.visited:
            return
        self.visited.add(name)
        function = self.functions[name]
        first: dict[Value | None, Node] = {}
        pairs: list[tuple[Node, Node]] = []
        for call in (node for node in function.nodes if node.callees):
            is_gradient = call.target == graph.INVOKE and signature.has_backward(self.callee(call))
            if is_gradient:
                self.note_parameters(call, function)
            for callee in call.callees:
                self.visit(callee)
            if not is_gradient:
                first[_path(call)] = call
            elif (path := _path(call)) in first and path is not None:
                pairs.append((first.pop(path), call))
            else:
                self.keep_whole(call)
        with Builder(function) as builder:
            for plain, gradient in pairs:
                self.split_call(builder, plain, gradient)
        for call in (node for node in function.nodes if node.callees):
            seconds = sum(costs.seconds_to_run(self.functions[callee], self.target) for callee in call.callees)
            call.attrs[attr.NANOSECONDS] = round(seconds * 1e9)

    def callee(self, call: Node) -> Graph:
        return self.functions[call.attrs[attr.CALLEE]]

    def note_parameters(self, call: Node, caller: Graph) -> None:
        if call.attrs[attr.CALLEE] not in self.visited:
            for arg, operand in zip(self.callee(call).args, call.args):
                if isinstance(operand, Value) and signature.role(operand.root) == signature.PARAMETER:
                    arg.attrs.setdefault(attr.ROLE, signature.PARAMETER)

    def keep_whole(self, call: Node) -> None:
        """With no forward call beside it, as in the backward of a branch, a gradient recomputes all that it needs."""
        joint, name = self.callee(call), f"{call.attrs['callee']}_whole"
        if name not in self.functions:
            self.functions[name] = whole = joint.copy()
            del whole.outputs[: whole.attrs.pop(attr.FORWARD_OUTPUTS)]
        call.attrs[attr.CALLEE] = name

    def halves(self, name: str) -> tuple[str, str]:
        names = f"{name.removesuffix('_gradient')}_forward", f"{name.removesuffix('_gradient')}_backward"
        if names[0] not in self.functions:
            halves = self.cut(self.functions[name]).functions
            self.functions.update(zip(names, (halves["forward"], halves["backward"])))
        return names

    def split_call(self, builder: Builder, plain: Node, gradient: Node) -> None:
        """Points `gradient` at the region's backward, and adds the ops that make what that takes."""
        joint, count = self.callee(gradient), gradient.attrs[attr.PATH] + 1
        given = [(signature.role(arg) == signature.TANGENT, operand) for arg, operand in zip(joint.args, gradient.args)]
        operands = [*plain.args[:count], *(operand for is_tangent, operand in given[count:] if not is_tangent)]
        names = self.halves(gradient.attrs[attr.CALLEE])
        forward = self.functions[names[0]]
        sizes = _sizes_in_caller(forward, operands)

        # What the caller has anyway is passed to backward directly, where the caller's own cut can see it.
        outputs, saved, _ = signature.results(forward)
        known: dict[Value, Any] = dict(zip(forward.args, operands))
        nodes = []
        for output, result in zip(outputs, plain.results):
            if isinstance(output, Value) and output.layout and output.root in saved:
                nodes.append(plain.derive(graph.VIEW, [result], _resized(output.root.layout, sizes)))
                known[output.root] = nodes[-1].result if output.layout.opaque is None else result
        own = [value for value in saved if isinstance(value, Value) and value not in known]
        known |= {v: Value(_resized(v.layout, sizes), v.kind) if v.layout else v.twin() for v in own}
        taken = [known[each] if isinstance(each, Value) else expr.substitute(each, sizes) for each in saved]

        if (name := f"{names[0]}_saving") not in self.functions:
            self.functions[name] = _returning(forward, outputs, own)
        attrs = {key: value for key, value in plain.attrs.items() if key != attr.EFFECT}
        results = [*(result.twin() for result in plain.results), *(known[value] for value in own)]
        saving = Node(graph.INVOKE, operands, results, attrs | {attr.CALLEE: name, attr.SAVES: True}, plain.source)
        following = builder.after(plain)
        for node in (saving, *(node for node in nodes if node.is_view)):
            builder.insert(node, following)
        tangents = [operand for is_tangent, operand in given if is_tangent]
        builder.rewrite(gradient, [*(taken[position] for position in signature.saved_positions(forward)), *tangents])
        gradient.attrs = {key: value for key, value in gradient.attrs.items() if key not in (attr.PATH, attr.EFFECT)}
        gradient.attrs[attr.CALLEE] = names[1]
        if any(map(facts.has_effect, self.functions[names[1]].nodes)):
            gradient.attrs[attr.EFFECT] = True


def _returning(forward: Graph, outputs: list[Any], saved: list[Value]) -> Graph:
    """The caller takes each result for a storage of its own."""
    visible = {storage_root(output) for output in outputs if isinstance(output, Value)}
    copies = {v: Node(graph.CLONE, [v], [v.twin()]) for v in saved if v.layout and storage_root(v) in visible}
    results = [*outputs, *(copies[value].result if value in copies else value for value in saved)]
    return Graph(forward.args, [*forward.nodes, *copies.values()], results, {attr.FORWARD_OUTPUTS: len(outputs)}).copy()


def _sizes_in_caller(function: Graph, operands: list[Any]) -> dict[str, expr.Size]:
    """What each size symbol of a region stands for in one call."""
    sizes: dict[str, expr.Size] = {}
    for arg, operand in zip(function.args, operands):
        if attr.SIZE in arg.attrs and not isinstance(operand, Value):
            sizes[arg.attrs[attr.SIZE]] = operand
        elif arg.layout and isinstance(operand, Value) and operand.layout.opaque is None:
            pairs = zip(arg.layout.sizes, operand.layout.sizes)
            sizes.update((str(ours), theirs) for ours, theirs in pairs if isinstance(ours, Expr))
    return sizes


def _resized(layout: Layout, sizes: dict[str, expr.Size]) -> Layout:
    shape = (tuple(expr.substitute(size, sizes) for size in each) for each in (layout.sizes, layout.strides))
    return Layout(*shape, layout.dtype, layout.device, 0, layout.opaque)  # type: ignore[call-arg,arg-type]


def _merge_calls(function: Graph) -> None:
    """Where a function makes both calls of a pair, the one that saves takes the place of the earlier."""
    if not any(map(_path, function.nodes)):
        return
    first: dict[Value, Node] = {}
    with Builder(function) as builder:
        for node in builder:
            if (path := _path(node)) is None or (earlier := first.setdefault(path, node)) is node:
                continue
            plain, saving = sorted([earlier, node], key=lambda call: attr.SAVES in call.attrs)
            count = saving.attrs[attr.PATH]
            attrs = saving.attrs | ({attr.EFFECT: True} if plain.attrs.get(attr.EFFECT) else {})
            first[path] = Node(
                saving.target, earlier.args[:count] + saving.args[count:], saving.results, attrs, saving.source
            )
            builder.insert(first[path], earlier)
            for old, new in zip(plain.results, saving.results):
                builder.replace(old, new)
            builder.erase(earlier)
            builder.erase(node)
        builder.reorder(_operands_first(builder.nodes))


def _operands_first(nodes: list[Node]) -> list[Node]:
    """A merged call may need a counter or a view that came later."""
    placed: dict[Node, None] = {}

    def place(node: Node) -> None:
        if node not in placed:
            for operand in node.operands:
                if operand.node:
                    place(operand.node)
            placed[node] = None

    for node in nodes:
        place(node)
    return list(placed)
