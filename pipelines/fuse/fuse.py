"""fuse: forms `fusecut.group` regions, each of which becomes one kernel.

    %a = torch.aten.sin %x                %b = "fusecut.group"(%x) ({
    %b = torch.aten.cos %a          ->    ^bb0(%in): %0 = torch.aten.sin %in
                                                     %1 = torch.aten.cos %0
                                                     "fusecut.yield"(%1) })

It assumes a pure function, apart from ops with effects, which stay outside and in order. A group reads whole tensors
and takes its own copy of each view that it reads through; views that others need form groups of their own.
"""

from __future__ import annotations

from fusecut.dialects import facts
from fusecut.dialects.ir import aliasing, attributes as attr, graph, refusals
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Module, Node, Value, remap
from fusecut.dialects.target import Target
from fusecut.pipelines.fuse import roots
from fusecut.pipelines.fuse.grouping import Group, Grouping
from fusecut.pipelines.fuse.horizontal import bundle
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    module.functions = {name: _fused(function, module.target, options) for name, function in module.functions.items()}


def _fused(function: Graph, target: Target, options: Options) -> Graph:
    """A new function, which takes over the arguments and the ops that stay outside groups."""
    grouping = roots.attach(Grouping(function, target).fuse(), options.autotune)
    bundle(grouping)
    for root, reason in grouping.obstacles.items():
        refusals.add(function, "fuse", f"its matmul stays in the library, as {reason}", root.source)

    nodes: list[Node] = []
    returned = {storage_root(output) for output in function.returned()}
    placed: dict[Value, Value] = {arg: arg for arg in function.args}

    def outside(value: Value) -> Value:
        """`value` among the new ops. A view is made when something first needs it."""
        if value not in placed:
            views: list[Node] = []
            base = value
            while base not in placed and base.node:
                views.append(base.node)
                base = base.node.args[0]
            mapping = {base: base.twin()}
            body = Graph([mapping[base]], [v.copy_as_view(mapping) for v in reversed(views)], [mapping[value]])
            placed[value] = Value(value.layout.at(value.offset - base.offset))
            nodes.append(Node(graph.GROUP, [placed[base]], [placed[value]], source=views[0].source, body=body))
        return placed[value]

    # Writes to inputs go last: every op before them reads the old values.
    groups = sorted(grouping.dag.order(), key=lambda group: any(map(aliasing.writes_an_input, group.members)))
    for group in groups:
        if group.root or grouping.is_kernel(group):
            outputs = grouping.outputs(group.members)
            stored_as = _stored_by_an_update(outputs, returned)
            replaced = [output for output in outputs if output not in stored_as]
            node = _as_node(grouping, group, replaced)
        else:
            (node,) = group.members
            node.attrs.setdefault(attr.REASON, grouping.refusals[node])
            replaced, stored_as = node.results, {}
        args = remap(node.args, {operand: outside(operand) for operand in node.operands})
        nodes.append(Node(node.target, args, node.results, node.attrs, node.source, node.body))
        placed.update(zip(replaced, node.results))
        placed.update((value, placed[copy]) for value, copy in stored_as.items())
    outputs = [outside(output) if isinstance(output, Value) else output for output in function.outputs]
    return Graph(function.args, nodes, outputs, function.attrs)


def _stored_by_an_update(outputs: list[Value], returned: set[Value]) -> dict[Value, Value]:
    """The results that the same kernel also copies over a whole tensor, where later ops can read them instead."""
    found = {}
    for output in outputs:
        update = output.node
        if update and update.overload == facts.aten.copy_.default and attr.WINDOW not in update.attrs:
            source = update.args[1]
            is_private = source not in returned and output not in returned
            if source in outputs and is_private and source.layout.addresses_like(output.layout):
                found[source] = output
    return found


def _as_node(grouping: Grouping, group: Group, outputs: list[Value]) -> Node:
    made = grouping.as_node(group.members, outputs)
    made.attrs |= group.attrs
    if group.parts:
        part_of = {node: number for number, part in enumerate(group.parts) for node in part}
        made.attrs[attr.PARTS] = tuple(part_of[output.node] for output in outputs if output.node)
    return made
