"""Takes what another form of forward saves to its backward, through the places that autograd has for the usual one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusecut.dialects.ir import signature
from fusecut.dialects.ir.graph import Graph, Value


class _Ticket(NamedTuple):
    # Backward's first arguments, and the versions of those that the caller can reach.
    saved: list[Any]
    versions: list[int]


def can_carry(usual: Graph) -> bool:
    """It needs a saved tensor's place, and has nothing to stand for an object."""
    tensors = signature.results(usual).saved_tensors
    return bool(tensors) and all(each.layout for each in tensors)


class Tickets:
    """Autograd saves one empty tensor, which holds the values. It frees them when it would free its own."""

    def __init__(self, usual: Graph, other: Graph) -> None:
        _, places, tensors = signature.results(usual)
        self.tensors, self.scalars = len(tensors), len(places) - len(tensors)
        outputs, saved, _ = signature.results(other)
        self.outputs, self.positions = len(outputs), signature.saved_positions(other)
        reachable = {each.root for each in (*signature.given(other), *outputs) if isinstance(each, Value)}
        taken = enumerate(saved[position] for position in self.positions)
        self.watched = [n for n, each in taken if isinstance(each, Value) and each.layout and each.root in reachable]

    def packed(self, results: Sequence[Any]) -> list[Any]:
        """The results of the other forward as those of the usual one."""
        saved = [results[self.outputs + position] for position in self.positions]
        for position in (n for n in self.watched if not isinstance(saved[n], torch.nn.Parameter)):
            saved[position] = saved[position].detach()  # a result would keep its own node alive
        carrier = torch.empty(0, device="cpu")
        carrier.ticket = _Ticket(saved, [saved[position]._version for position in self.watched])
        return [*results[: self.outputs], *[carrier] * self.tensors, *[0] * self.scalars]

    def unpack(self, args: list[Any]) -> bool:
        """Makes the usual backward's arguments those of the other, if they are from `packed`."""
        if (ticket := getattr(args[self.scalars], "ticket", None)) is None:
            return False
        for position, version in zip(self.watched, ticket.versions):
            if (tensor := ticket.saved[position])._version != version:
                raise RuntimeError(_modified(tensor, version))
        args[: self.scalars + self.tensors] = ticket.saved
        return True


def _modified(tensor: Tensor, version: int) -> str:
    return (
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{tensor.type()} {list(tensor.shape)}] is at version {tensor._version}; expected version {version} instead"
    )
