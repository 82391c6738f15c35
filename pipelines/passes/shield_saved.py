"""shield-saved: keeps backward from reading a tensor that eager's would not, where the caller may well change it.

    func.func @joint(%x, %bank {is_data}, %g) {                 func.func @joint(%x, %bank {may_change}, %g) {
      %c = torch.aten.clone %bank                       ->        %c = torch.aten.clone %bank {snapshot}
      ... fusecut.matmul %g, %c {origin = "backward"}             ...

The cut is free to save an input or a result and recompute from it. Between forward and backward, though, a loader
refills its buffer, batch norm moves its statistics, and a queue that was cloned is overwritten. So data that eager's
backward does not read is saved only as a copy, and a clone of an input or a result is never looked through.
"""

from __future__ import annotations

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, signature
from fusecut.dialects.ir.aliasing import storage_root
from fusecut.dialects.ir.graph import Graph, Module, Node, Value
from fusecut.pipelines.options import Options

aten = torch.ops.aten


def run(module: Module, options: Options) -> None:
    if joint := module.functions.get("joint"):
        _shield(joint)


def _shield(joint: Graph) -> None:
    late = (node for node in joint.nodes if node.is_backward or node.attrs.get(attr.POLICY) in attr.RECOMPUTING)
    read = {storage_root(operand) for node in late if not node.is_view for operand in node.operands}
    for arg in joint.args:
        if arg.attrs.get(attr.IS_DATA) and arg not in read:
            arg.attrs[attr.MAY_CHANGE] = True

    results = (output for output in signature.results(joint).outputs if isinstance(output, Value))
    held_by_the_caller = {*joint.args, *map(storage_root, results)}
    for node in joint.nodes:
        is_free = not node.is_backward and attr.POLICY not in node.attrs
        if is_free and _only_copies(node) and storage_root(node.args[0]) in held_by_the_caller:
            node.attrs[attr.SNAPSHOT] = True


def _only_copies(node: Node) -> bool:
    """Whether the op can have no other purpose, as `contiguous` and a cast have."""
    if node.target not in (aten.clone.default, aten._to_copy.default) or facts.why_not_fusable(node):
        return False
    source, result = node.args[0].layout, node.result.layout
    keeps_order = node.arg("memory_format") in (None, torch.preserve_format) or source.addresses_like(result)
    return keeps_order and (source.dtype, source.device) == (result.dtype, result.device)
