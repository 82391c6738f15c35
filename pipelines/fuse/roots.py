"""Gives a kernel the matmul or attention whose result it reads as its root, where a backend is faster with both in one.

The other ops of such a group are its epilogue. The root's result is then written only if something else reads it. A
matmul whose result another only adds to, as an adapter's is, may join that one's sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusecut.codegen.backends import registry
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Node
from fusecut.pipelines.fuse.grouping import Group, Grouping


def attach(grouping: Grouping) -> Grouping:
    """Later roots choose first, since a kernel that joins an earlier one would delay it."""
    for root in [node for node in grouping.needs if node.target in graph.ROOTS]:
        offered = (backend.roots(grouping.target, root.result.layout.device) for backend in registry.BACKENDS)
        if any(root.target in each for each in offered) and not grouping.group_of[root].root:
            offers = [(*_offer(grouping, groups), groups) for groups in _candidates(grouping, root)]
            gain, seconds, groups = max(offers, key=lambda offer: offer[0], default=(0, 0, []))
            if gain > 0:
                _join(grouping, groups, root, seconds)
    return grouping


def _candidates(grouping: Grouping, root: Node) -> Iterator[list[Group]]:
    """The root's own group, some of the matmuls that it adds to, and perhaps a kernel."""
    own, chain = grouping.group_of[root], [root]
    while chain[-1].target == graph.MATMUL and (summand := chain[-1].args[2]) and summand.node:
        is_free = summand.node.target == graph.MATMUL and not grouping.group_of[summand.node].root
        if not is_free or grouping.readers[summand] != chain[-1:] or len(chain) == grouping.tuning.max_joined_matmuls:
            break
        chain.append(summand.node)
    readers = (grouping.group_of[reader] for result in root.results for reader in grouping.readers[result] if reader)
    kernels = [
        each
        for each in dict.fromkeys(readers)
        if grouping.is_kernel(each)
        and not any(node.target == graph.UPDATE for node in each.members)
        and not grouping.dag.would_cycle(own, each)
        and not grouping.holds_memory_too_long(own, each)
    ]
    for length in range(1, len(chain) + 1):
        groups = [grouping.group_of[node] for node in chain[:length]]
        yield from ([*groups, kernel] for kernel in kernels)
        if length > 1:
            yield groups


def _offer(grouping: Grouping, groups: Sequence[Group]) -> tuple[float, float]:
    """The seconds that one kernel for all of them saves, and takes."""
    target, members = grouping.target, set[Node]().union(*(group.members for group in groups))
    together = registry.seconds(joined := grouping.as_node(members, grouping.outputs(members)), target)
    if together == math.inf:
        for reason in filter(None, (backend.obstacle(joined, target) for backend in registry.BACKENDS)):
            grouping.obstacles[next(iter(groups[0].members))] = reason
        return -math.inf, together
    apart = sum(grouping.seconds(group.members) or 0 for group in groups if grouping.is_kernel(group))
    apart += sum(registry.seconds(node, target) for node in members if node.target in graph.ROOTS)
    return apart - together * (1 + grouping.tuning.min_root_gain), together


def _join(grouping: Grouping, groups: Sequence[Group], root: Node, seconds: float) -> None:
    joined, *others = groups
    for group in others:
        merged = grouping.merge(joined, group)
        assert merged is not None  # a summand has no other reader, and the kernel closes no cycle
        joined = merged
    joined.root, joined.seconds = root, seconds
