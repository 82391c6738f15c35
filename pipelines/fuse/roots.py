"""Gives a kernel the matmul or attention whose result it reads as its root, where a backend is faster with both in one.

The other ops of such a group are its epilogue. The root's result is then written only if something else reads it.
"""

from __future__ import annotations

from fusecut.codegen.backends import registry
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Node
from fusecut.pipelines.fuse.grouping import Group, Grouping


def attach(grouping: Grouping) -> Grouping:
    offered = {target for backend in registry.BACKENDS for target in backend.roots}
    for root in [node for node in grouping.position if node.target in offered and node in grouping.needs]:
        readers = (reader for result in root.results for reader in grouping.readers[result] if reader)
        for kernel in dict.fromkeys(grouping.group_of[reader] for reader in readers):
            if grouping.is_kernel(kernel):
                _try(grouping, root, kernel)
    return grouping


def _try(grouping: Grouping, root: Node, kernel: Group) -> None:
    group, target = grouping.group_of[root], grouping.target
    if grouping.dag.would_cycle(group, kernel) or any(node.target == graph.UPDATE for node in kernel.members):
        return
    apart = (group.seconds or registry.seconds(root, target)) + (grouping.seconds(kernel.members) or 0)
    members = group.members | kernel.members
    together = registry.seconds(grouping.as_node(members, grouping.outputs(members)), target)
    if together < apart and (merged := grouping.merge(group, kernel)):
        merged.root, merged.seconds = root, together
