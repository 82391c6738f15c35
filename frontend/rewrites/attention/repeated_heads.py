"""Finds the keys and values whose heads were repeated for grouped-query attention."""

from __future__ import annotations

from torch import fx

from fusecut.frontend.errors import Refused
from fusecut.frontend.graphs.dynamo_graph import argument, example, is_plain, op_name, same
from fusecut.frontend.graphs.effects import Effects, known_writes

_ALL = slice(None)


def unrepeated(node: fx.Node, reader: fx.Node, effects: Effects) -> fx.Node | None:
    """The tensor of which `node` holds each head several times in a row, which is how enable_gqa pairs heads.

    Raises Refused if there is one, but `reader` might find something else in it.
    """
    if not (steps := _steps(node)):
        return None
    full, heads = example(node), example(source := steps[-1].args[0])
    if not is_plain(heads) or heads.dim() != 4 or heads.dtype != full.dtype:
        return None
    if not all(same(heads.shape[dim], full.shape[dim]) for dim in (0, 2, 3)):
        return None
    if not effects.in_one_mode([*steps, reader]):
        raise Refused("its heads stay repeated, as gradient mode may differ where they were copied")
    # A cache is written before it is repeated, which does no harm.
    if any(effects.is_written_between(each, steps[-1], reader) for each in (source, *steps)):
        raise Refused("its heads stay repeated, as they or their copies may be written before it reads them")
    if any(known_writes(user) != [] for step in steps for user in step.users):
        raise Refused("its heads stay repeated, as their copies are given to an op with effects")
    return source


def _steps(node: fx.Node) -> list[fx.Node]:
    """The ops that repeat the heads, last first: `repeat_interleave`, or `x[:, :, None].expand(...)` reshaped."""
    name = op_name(node)
    if name == "repeat_interleave" and node.args and argument(node, 2, "dim") in (1, -3):
        return [node] if isinstance(argument(node, 1, "repeats"), int) else []
    if name not in ("reshape", "view", "flatten") or not node.args:
        return []
    steps = [node, node.args[0]]
    if op_name(steps[-1]) == "contiguous":
        steps.append(steps[-1].args[0])
    if op_name(expanded := steps[-1]) != "expand" or example(expanded).dim() != 5:
        return []
    if not _inserts_a_dimension(inner := expanded.args[0]):
        return []
    grows_only_there = all(same(example(expanded).shape[dim], example(inner).shape[dim]) for dim in (0, 1, 3, 4))
    return [*steps, inner] if grows_only_there else []


def _inserts_a_dimension(node: fx.Node) -> bool:
    if not node.args or not is_plain(example(node)) or example(node).dim() != 5:
        return False
    if op_name(node) == "getitem":
        index = node.args[1]
        return isinstance(index, tuple) and index[:3] == (_ALL, _ALL, None) and all(i in (_ALL, ...) for i in index[3:])
    return op_name(node) == "unsqueeze" and argument(node, 1, "dim") in (2, -3)
