"""remove-mutations: turns the writes to attention's scores and masks into new values, so that attention is found.

    s = q @ k                               s = q @ k
    s.masked_fill_(future, -inf)    ->      t = s.masked_fill(future, -inf)
    s.softmax(-1)                           t.softmax(-1)

It takes only a temporary that nothing has read, viewed or saved before its last write.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fusecut.frontend.graphs.dynamo_graph import (
    SAME_STORAGE,
    call_on_examples,
    example,
    is_plain,
    op_name,
    same_strides,
)
from fusecut.frontend.graphs.effects import Effects
from fusecut.frontend.rewrites.attention.matching import has_candidates
from fusecut.frontend.rewrites.context import Context

_OUT_OF_PLACE: dict[Any, Any] = {f"{name}_": name for name in ("masked_fill", "add", "mul", "div", "tril", "triu")}
_OUT_OF_PLACE |= {operator.iadd: operator.add, operator.imul: operator.mul, operator.itruediv: operator.truediv}
_OUT_OF_PLACE |= {operator.iand: operator.and_, operator.ior: operator.or_}
# Autograd does not save their results, so eager raises nothing when one is written.
_UNSAVED = ("matmul", "bmm", "add", "mul", "div", "truediv", "masked_fill", "to", "float")


def run(gm: fx.GraphModule, context: Context) -> None:
    if not has_candidates(gm.graph):
        return
    effects = Effects(gm.graph)
    sharing: dict[Any, list[fx.Node]] = {}
    for node in gm.graph.nodes:
        for storage in effects.storages([node]):
            sharing.setdefault(storage, []).append(node)
    for first, *rest in sharing.values():
        # A view made after the last write sees the same elements in the new value.
        writes = effects.writers(first)
        if writes and writes == rest[: len(writes)] and _is_private(first, writes, effects):
            _make_pure(first, writes, effects)


def _is_private(first: fx.Node, writes: list[fx.Node], effects: Effects) -> bool:
    value, chain = example(first), [first, *writes]
    if not op_name(first) or not is_plain(value) or (value.requires_grad and op_name(first) not in _UNSAVED):
        return False
    if not effects.in_one_mode(chain) or any(SAME_STORAGE in node.meta for node in chain):
        return False
    readers = (user for node in chain for user in node.users if user not in writes and op_name(user) != "size")
    if any(effects.position[reader] < effects.position[writes[-1]] for reader in readers):
        return False
    return all(write.target in _OUT_OF_PLACE and write.args[0] in chain and _keeps_its_type(write) for write in writes)


def _keeps_its_type(write: fx.Node) -> bool:
    """Whether the out-of-place form of an op gives the dtype and strides of the tensor that it writes."""
    target, write.target = write.target, _OUT_OF_PLACE[write.target]
    result = call_on_examples(write)
    write.target = target
    return result.dtype == example(write).dtype and same_strides(result, example(write))


def _make_pure(first: fx.Node, writes: list[fx.Node], effects: Effects) -> None:
    """The last write keeps its example, which its views share. The values before it get storages of their own."""
    for earlier, write in zip([first, *writes], writes):
        write.target = _OUT_OF_PLACE[write.target]
        for user in list(earlier.users):
            if effects.position[user] > effects.position[write]:
                user.replace_input_with(earlier, write)
        old = example(earlier)
        with old.fake_mode:
            fresh = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device=old.device)
        earlier.meta["example_value"] = fresh.requires_grad_(old.requires_grad)
