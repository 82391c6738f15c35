"""place-copies: sends the saved values that the cut has marked to host memory and back, behind other work.

    @forward:   %h = fusecut.offload %x          @backward(%h):  %f = fusecut.fetch %h
                ...                                              ...
                return (fusecut.arrived %h, %x)                  fusecut.matmul %g, (fusecut.arrived %f, %h)

Forward starts a copy as soon as the value is made, and holds the value until the copy should have ended. Backward
starts one just early enough. It runs after `order`, since it counts the time between ops.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import accumulate

from fusecut.codegen.backends import registry
from fusecut.dialects.builder import Builder
from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.dialects.target import Target
from fusecut.pipelines.options import Options


def run(module: Module, options: Options) -> None:
    forward, backward = module.functions.get("forward"), module.functions.get("backward")
    if not backward or not any(attr.OFFLOADED in arg.attrs for arg in backward.args):
        return
    if forward:
        first = forward.attrs[attr.FORWARD_OUTPUTS]
        pairs = zip(signature.saved_positions(forward), backward.args)
        _offload(forward, [first + position for position, arg in pairs if attr.OFFLOADED in arg.attrs], module.target)
    _fetch(backward, module.target)


def _starts(nodes: list[Node], target: Target) -> list[float]:
    """When each op starts, and when the last one ends."""

    def seconds(node: Node) -> float:
        layout = next((value.layout for value in node.results if value.layout), None)
        return registry.seconds(node, target) if layout and not node.is_view else 0

    return [0, *accumulate(map(seconds, nodes))]


def _copy_seconds(value: Value, target: Target) -> float:
    return value.nbytes / target.processor(value.layout.device).link_bytes_per_second


def _windows(values: list[Value], target: Target) -> list[int]:
    """For each value, how many from it on may be under way together."""
    ends = [0, *accumulate(value.nbytes for value in values)]
    limit = target.tuning.max_copies_under_way * max((value.nbytes for value in values), default=0)
    return [bisect_right(ends, start + limit) - 1 - number for number, start in enumerate(ends[:-1])]


def _arrived(builder: Builder, copy: Node, before: Node | None) -> Value:
    node = Node(graph.ARRIVED, [copy.result, *copy.args], [copy.result.twin()], {attr.ALIASES: (0,)}, copy.source)
    return builder.insert(node, before).result


def _offload(forward: Graph, positions: list[int], target: Target) -> None:
    ops, starts = [*forward.nodes, None], _starts(forward.nodes, target)
    number = {node: place for place, node in enumerate(forward.nodes)}
    ready = sorted((number.get(forward.outputs[position].root.node, -1) + 1, position) for position in positions)
    link_is_free, views, windows = 0.0, [], _windows([forward.outputs[position] for _, position in ready], target)
    with Builder(forward) as builder:
        for count, (place, position) in enumerate(ready):
            value = given = forward.outputs[position]
            if given.node and given.node.is_view:  # `order` leaves a view that is only returned until the end
                view = given.node.derive(graph.VIEW, [given.root], given.layout.at(given.offset))
                value = builder.insert(view, ops[place]).result
                views.append(given.node)
            host, source = Value(replace(value.layout.at(0), device="cpu")), value.node and value.node.source
            copy = builder.insert(Node(graph.OFFLOAD, [value], [host], source=source), ops[place])
            link_is_free = max(link_is_free, starts[place]) + _copy_seconds(value, target)
            latest = ready[after][0] if (after := count + windows[count]) < len(ready) else len(ops) - 1
            builder.set_result(position, _arrived(builder, copy, ops[min(bisect_left(starts, link_is_free), latest)]))
        for view in views:
            builder.erase_if_unused(view)


def _fetch(backward: Graph, target: Target) -> None:
    ops, starts = [*backward.nodes, None], _starts(backward.nodes, target)
    number = {node: place for place, node in enumerate(ops)}
    with Builder(backward) as builder:
        marked = [arg for arg in backward.args if attr.OFFLOADED in arg.attrs]
        hosts = {arg: Value(replace(arg.layout, device="cpu"), attrs=dict(arg.attrs)) for arg in marked}
        for host in hosts.values():
            del host.attrs[attr.OFFLOADED]
        uses = {arg: min(number[reader] for reader, _ in reads) for arg in marked if (reads := builder.reads(arg))}
        needed, places, next_start = sorted(uses, key=uses.__getitem__), {}, starts[-1]
        for (count, arg), window in zip(reversed(list(enumerate(needed))), _windows(needed[::-1], target)):
            next_start = min(next_start, starts[uses[arg]]) - _copy_seconds(arg, target)
            earliest = uses[needed[count - window]] if count >= window else 0
            places[arg] = max(min(bisect_right(starts, next_start) - 1, uses[arg]), earliest)
        builder.set_arguments(hosts.get(arg, arg) for arg in backward.args)
        for arg in needed:
            copy = builder.insert(Node(graph.FETCH, [hosts[arg]], [Value(arg.layout.at(0))]), ops[places[arg]])
            builder.replace(arg, _arrived(builder, copy, ops[uses[arg]]))
            builder.restore_order()
