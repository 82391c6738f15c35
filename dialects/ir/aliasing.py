"""Which values share a storage, and which operands an op writes."""

from __future__ import annotations

from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.graph import Graph, Node, Value, leaves


def storage_root(value: Value) -> Value:
    """The value that owns this one's storage, through views of every kind."""
    while True:
        value = value.root
        aliases = value.node.attrs.get(attr.ALIASES) if value.node else None
        if not value.node or not aliases or (operand := aliases[value.node.results.index(value)]) < 0:
            return value
        value = leaves(value.node.args)[operand]


def owners(function: Graph) -> dict[Value, Value]:
    """For each value, the first value in its storage, through views and through mutations in place."""
    owner = {arg: arg for arg in function.args}
    for node in function.nodes:
        if node.is_view:
            owner[node.result] = owner[node.args[0]]
            continue
        owner.update((result, result) for result in node.results)
        for name in (attr.ALIASES, attr.WRITES):
            for result, position in zip(node.results, node.attrs.get(name, ())):
                if position >= 0:
                    owner[result] = owner[leaves(node.args)[position]]
    return owner


def only_aliases(node: Node) -> bool:
    """Whether every result is a view of an operand, though not one that a layout describes."""
    return min(node.attrs.get(attr.ALIASES) or [-1]) >= 0


def writes_an_input(node: Node) -> bool:
    """Whether the op must wait until all that reads the function's inputs has run."""
    schema = getattr(node.target, "_schema", None)
    return node.target == graph.WRITE_BACK or (schema is not None and schema.is_mutable)


def written_inputs(node: Node) -> list[Value]:
    """What a write-back, or an op whose schema mutates, writes."""
    if node.target == graph.WRITE_BACK:
        return node.args[:1]
    if not writes_an_input(node):
        return []
    declared = zip(node.target._schema.arguments, node.args)
    written = [arg for argument, arg in declared if argument.alias_info and argument.alias_info.is_write]
    return [leaf for leaf in leaves(written) if isinstance(leaf, Value)]


def written_in_place(node: Node) -> list[Value]:
    """The operands whose storage the op's results take over, once functionalization is lowered."""
    return [leaves(node.args)[position] for position in node.attrs.get(attr.WRITES, ()) if position >= 0]


def updated_operands(node: Node) -> dict[int, int]:
    """For a functional wrapper of a mutation: result -> the position of the argument that it is a changed copy of."""
    if node.target == graph.UPDATE:
        return {0: 0}
    if node.body is not None:
        producers = {i: output.node for i, output in enumerate(node.body.outputs)}
        return {i: node.body.args.index(p.args[0]) for i, p in producers.items() if p and p.target == graph.UPDATE}
    return {result: operand for result, operand in enumerate(node.attrs.get(attr.UPDATES, ())) if operand >= 0}
