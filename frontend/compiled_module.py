"""A compiled module whose checkpoints are those of the plain one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch._dynamo.eval_frame import OptimizedModule

_WRAPPED = "_orig_mod."


class CompiledModule(OptimizedModule):
    """`torch.compile`'s wrapper without the `_orig_mod.` that it puts in every key. It still loads such keys."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if any(key.startswith(_WRAPPED) for key in state_dict):
            return super().load_state_dict(state_dict, *args, **kwargs)
        return self._orig_mod.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A parent module calls this, and then looks for the keys of each child under the child's name."""
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(prefix + _WRAPPED)]:
            state_dict[prefix + _WRAPPED + key.removeprefix(prefix)] = state_dict.pop(key)
