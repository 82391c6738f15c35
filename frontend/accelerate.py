"""Makes the backend known to accelerate, through which transformers' `Trainer` compiles."""

from __future__ import annotations

import importlib

import torch

from fusecut.frontend.backend import backend
from fusecut.frontend.torch_api.dynamo import register_backend

_NAME = "fusecut"


def register_with_accelerate() -> None:
    """Call this before making a `Trainer` with `torch_compile_backend="fusecut"`, or an `Accelerator`.

    accelerate accepts only the backends of a fixed enum, and has no way to extend it.
    """
    if _NAME not in torch.compiler.list_backends():  # the entry point exists only once the package is installed
        register_backend(backend, name=_NAME)
    backends, value = importlib.import_module("accelerate.utils").DynamoBackend, _NAME.upper()
    if value not in backends.__members__:
        member = str.__new__(backends, value)
        member._name_ = member._value_ = value
        setattr(backends, value, member)
        backends._member_map_[value] = backends._value2member_map_[value] = member
