"""An MLIR compiler for PyTorch training and inference."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusecut.frontend.api import compile
    from fusecut.pipelines.budget import BudgetError

__all__ = ["BudgetError", "compile"]

# Names load on first use, so that `fusecut.runtime` can be imported without the compiler.
_HOMES = {"compile": "fusecut.frontend.api", "BudgetError": "fusecut.pipelines.budget"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fusecut' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
