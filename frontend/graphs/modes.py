"""The grad mode and the autocast that each op of Dynamo's graph runs under."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import fx

from fusecut.frontend.graphs.dynamo_graph import called, example

_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_HARMLESS = ("_log_api_usage_once", "lazy_load_decompositions")
# How each changes the number of other modes that are open.
_NESTING = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}


class Mode(NamedTuple):
    has_grad: bool
    # The arguments of each `torch.autocast` that the graph has entered.
    autocasts: tuple[tuple, ...]

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield


def _name(node: fx.Node) -> str:
    return called(node) if str(getattr(node.target, "__module__", "")).partition(".")[0] == "torch" else ""


def is_known(node: fx.Node) -> bool:
    return _name(node) in (*_SWITCHES, *_HARMLESS)


def before_each(ops: Iterable[fx.Node], switches: Collection[fx.Node]) -> Iterator[Mode | None]:
    """The mode before each op and after the last. It is None where some other mode may be on."""
    mode, depth, is_lost = Mode(torch.is_grad_enabled(), ()), 0, False
    for node in ops:
        yield None if depth or is_lost else mode
        name = _name(node)
        if name == "_set_grad_enabled":
            mode = mode._replace(has_grad=node.args[0])
        elif name == "_enter_autocast":
            mode = mode._replace(autocasts=(*mode.autocasts, node.args))
        elif name == "_exit_autocast":
            mode = mode._replace(autocasts=mode.autocasts[:-1])
        elif name in _NESTING:
            depth += _NESTING[name]
        elif node in switches and name not in _HARMLESS:
            is_lost |= not isinstance(example(node), torch.SymInt | torch.SymFloat | torch.SymBool)
    yield None if depth or is_lost else mode
