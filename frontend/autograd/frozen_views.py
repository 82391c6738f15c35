"""Results that are views made under `no_grad`. In eager they have `requires_grad`, and yet pass no gradient on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._autograd import CreationMeta, _get_creation_meta

from fusecut.frontend.importer.joint_graph import outputs_of
from fusecut.frontend.rewrites.dynamo_graph import example


def _is_frozen(value: Any) -> bool:
    is_view = isinstance(value, Tensor) and value.requires_grad and value._is_view()
    return is_view and _get_creation_meta(value) == CreationMeta.NO_GRAD_MODE and value.is_leaf


def kept_frozen(compiled: Callable[..., Any], gm: fx.GraphModule) -> Callable[..., Any]:
    """AOTAutograd makes such a view again in the caller's grad mode, or detaches it."""
    positions = [position for position, result in enumerate(outputs_of(gm)) if _is_frozen(example(result))]

    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        for position in (position for position in positions if not _is_frozen(results[position])):
            with torch.inference_mode(False), torch.no_grad():
                base = results[position] if results[position].requires_grad else results[position].detach()
                results[position] = base.requires_grad_().view_as(base)
        return results

    return run if positions else compiled
