"""The hooks that `tie-gradients` puts on the nodes of autograd while it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fusecut.frontend.importer.markers import TIED
from fusecut.frontend.torch_api.tensors import FunctionalTensor


class StandsForOps(torch.autograd.Function):
    """Its backward will be replaced by that of the ops it stands for, which have their own ties."""


@fx.node.has_side_effect
def tie_gradients(*roots: Tensor) -> None:
    seen, stack = set(), [root.grad_fn for root in roots]
    while stack:
        if (node := stack.pop()) is None or node in seen:
            continue
        seen.add(node)
        stack += [following for following, _ in node.next_functions]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if issubclass(node._forward_cls, StandsForOps):
                continue
            node.register_prehook(lambda given: _tied(given, given))
            node.register_hook(_tied)
        elif (
            node.name() == "PowBackward0" and isinstance(node._saved_exponent, int | float) and not node._saved_exponent
        ):
            node.register_hook(_tied)  # it returns zeros without a look at its gradient


def _tied(gradients: Sequence[Any], given: Sequence[Any]) -> tuple:
    causes = list(filter(_is_plain, given))
    return tuple(TIED(each, causes) if _is_plain(each) else each for each in gradients)


def _is_plain(gradient: Any) -> bool:
    return type(gradient) is FunctionalTensor and gradient.layout == torch.strided and not gradient.is_conj()
