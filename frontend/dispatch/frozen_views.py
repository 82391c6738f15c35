"""Results that are views made under `no_grad`. In eager they have `requires_grad`, and yet pass no gradient on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusecut.frontend.dispatch.compilation import Compilation
from fusecut.frontend.dispatch.late import Compiled
from fusecut.frontend.graphs.dynamo_graph import example
from fusecut.frontend.graphs.joint_graph import outputs_of
from fusecut.frontend.torch_api.tensors import CreationMeta, get_creation_meta


def _is_frozen(value: Any) -> bool:
    is_view = isinstance(value, Tensor) and value.requires_grad and value._is_view()
    return is_view and get_creation_meta(value) == CreationMeta.NO_GRAD_MODE and value.is_leaf


def around(compiled: Compiled, compilation: Compilation) -> Compiled:
    """AOTAutograd makes such a view again in the caller's grad mode, or detaches it."""
    positions = [position for position, result in enumerate(outputs_of(compilation.gm)) if _is_frozen(example(result))]

    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        for position in (position for position in positions if not _is_frozen(results[position])):
            with torch.inference_mode(False), torch.no_grad():
                base = results[position] if results[position].requires_grad else results[position].detach()
                results[position] = base.requires_grad_().view_as(base)
        return results

    return run if positions else compiled
