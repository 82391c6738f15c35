"""Gives a kernel the matmul or attention whose result it reads as its root, where a backend is faster with both in one.

The other ops of such a group are its epilogue. The root's result is then written only if something else reads it. A
matmul whose result another only adds to, as an adapter's is, may join that one's sum, and so may a
kernel that picks the rows of its left factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import torch

from fusecut.codegen.backends import registry
from fusecut.codegen.host import stopwatch
from fusecut.dialects import facts
from fusecut.dialects.ir import graph
from fusecut.dialects.ir.graph import Node
from fusecut.pipelines.fuse.grouping import Group, Grouping


class _Offer(NamedTuple):
    """The seconds of some groups as one kernel and as they are, and what is saved beyond the error of those."""

    groups: Sequence[Group]
    node: Node
    together: float
    apart: float
    gain: float


def attach(grouping: Grouping, is_timed: bool = False) -> Grouping:
    """Later roots choose first, since a kernel that joins an earlier one would delay it."""
    for root in [node for node in grouping.needs if node.target in graph.ROOTS]:
        offered = (backend.roots(grouping.target, root.result.layout.device) for backend in registry.BACKENDS)
        if any(root.target in each for each in offered) and not grouping.group_of[root].root:
            offers = [each for groups in _candidates(grouping, root) if (each := _offer(grouping, groups))]
            if is_timed:
                most = 1 + grouping.tuning.max_timed_loss
                offers = [_timed(grouping, each) for each in offers if each.together < most * each.apart]
            if offers and (best := max(offers, key=lambda offer: offer.gain)).gain > 0:
                _join(grouping, best, root)
    return grouping


def _candidates(grouping: Grouping, root: Node) -> Iterator[list[Group]]:
    """The root's own group, some of the matmuls that it adds to, a kernel before it, and one or all after it."""
    own, chain = grouping.group_of[root], [root]
    while chain[-1].target == graph.MATMUL and (summand := chain[-1].args[2]) and summand.node:
        is_free = summand.node.target == graph.MATMUL and not grouping.group_of[summand.node].root
        if not is_free or grouping.readers[summand] != chain[-1:] or len(chain) == grouping.tuning.max_joined_matmuls:
            break
        if _waits_too_long(grouping, summand.node, chain[-1]):
            break
        chain.append(summand.node)
    readers = [grouping.group_of[reader] for result in root.results for reader in grouping.readers[result] if reader]
    kernels = [
        each
        for each in dict.fromkeys(readers)
        if grouping.is_kernel(each)
        and not any(node.target == graph.UPDATE for node in each.members)
        and not grouping.dag.would_cycle(own, each)
        and not grouping.holds_memory_too_long(own, each)
    ]
    gathers = [
        [grouping.group_of[each]] for each in [root.args[0].root.node] if each and _only_feeds(grouping, each, root)
    ]
    are_all = len(kernels) > 1 and root.target in graph.MATMULS and set(kernels) == set(readers)
    epilogues = [[], *([each] for each in kernels), *[kernels] * are_all]
    for length, before, after in product(range(1, len(chain) + 1), [[], *gathers], epilogues):
        if after or root.target in graph.MATMULS:
            yield [*(grouping.group_of[node] for node in chain[:length]), *after, *before]


def _waits_too_long(grouping: Grouping, matmul: Node, following: Node) -> bool:
    """Whether its large factors, such as a chunk of logits, would live while other matmuls make the next."""
    held = sum(factor.nbytes for factor in matmul.args[:2] if factor.root.node)
    calls = grouping.group_of[following].last_call - grouping.group_of[matmul].last_call
    return held >= grouping.tuning.max_bytes_delayed and calls > 1


def _only_feeds(grouping: Grouping, node: Node, root: Node) -> bool:
    """Whether it is in a kernel that gathers, and whose result nothing else reads."""
    if not (group := grouping.group_of.get(node)) or facts.Kind.GATHER not in map(facts.kind_of, group.members):
        return False
    return grouping.is_kernel(group) and [grouping.readers[each] for each in grouping.outputs(group.members)] == [
        [root]
    ]


def _as_node(grouping: Grouping, groups: Sequence[Group]) -> Node:
    members = set[Node]().union(*(group.members for group in groups))
    return grouping.as_node(members, grouping.outputs(members))


def _offer(grouping: Grouping, groups: Sequence[Group]) -> _Offer | None:
    target, tuning = grouping.target, grouping.tuning
    together = registry.seconds(joined := _as_node(grouping, groups), target)
    if together == math.inf:
        for reason in filter(None, (each.obstacle(joined, target) for each in registry.BACKENDS if len(groups) > 1)):
            grouping.obstacles[next(iter(groups[0].members))] = reason
        return None
    apart = sum(grouping.seconds(group.members) or 0 for group in groups if grouping.is_kernel(group))
    apart += sum(registry.seconds(x, target) for group in groups for x in group.members if x.target in graph.ROOTS)
    margin = tuning.min_root_gain if len(groups) > 1 else max(tuning.min_root_gain, tuning.min_lone_gain)
    spared = sum(each.target in graph.MATMULS for group in groups[1:] for each in group.members) * bool(joined.symbols)
    on_the_host = min(spared * tuning.spared_call_seconds, tuning.max_spared_share * apart)
    return _Offer(groups, joined, together, apart, apart + on_the_host - together * (1 + margin))


def _timed(grouping: Grouping, offer: _Offer) -> _Offer:
    """Where the device has no room for the operands, the estimate stands."""
    target, node = grouping.target, offer.node
    parts = [(_as_node(grouping, [group]), grouping.is_kernel(group)) for group in offer.groups]
    try:
        apart = sum(stopwatch.seconds(part, target, is_kernel) for part, is_kernel in parts)
        choices = registry.backend_for(node, target).choices(node, target)
        forms = [Node(node.target, node.args, node.results, each, node.source, node.body) for each in choices]
        together, node = min(((stopwatch.seconds(each, target, True), each) for each in forms), key=itemgetter(0))
    except torch.OutOfMemoryError:
        return offer
    return _Offer(offer.groups, node, together, apart, apart - together * (1 + grouping.tuning.min_timed_gain))


def _join(grouping: Grouping, offer: _Offer, root: Node) -> None:
    joined, *others = offer.groups
    for group in others:
        merged = grouping.merge(joined, group)
        assert merged is not None  # a summand or a gather has no other reader, and the kernel closes no cycle
        joined = merged
    joined.root, joined.seconds, joined.attrs = root, offer.together, offer.node.attrs
