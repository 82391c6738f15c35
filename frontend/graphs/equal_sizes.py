"""Ties the varying sizes of a batch's tokens, masks and labels together.

Dynamo gives each its own symbol, and then learns at most that products of them are equal. No pass can work with that.
"""

from __future__ import annotations

from itertools import product

from torch import fx

from fusecut.frontend.graphs.dynamo_graph import example, hint, is_plain


def guard_equal_sizes(gm: fx.GraphModule) -> None:
    """Where a tensor of integers has the leading sizes of another input, a guard says that it always will."""
    inputs = filter(is_plain, map(example, gm.graph.find_nodes(op="placeholder")))
    varying = [each for each in inputs if not all(isinstance(size, int) for size in each.shape)]
    shapes = {str(each.shape): each.shape for each in varying}.values()
    of_integers = {str(each.shape): each.shape for each in varying if not each.is_floating_point()}.values()
    for short, long in product(of_integers, shapes):
        pairs = list(zip(short, long))
        if len(short) <= len(long) and all(hint(a) is not None and hint(a) == hint(b) for a, b in pairs):
            for first, second in pairs:
                if not isinstance(first, int) and not isinstance(second, int):
                    bool(first == second)
