"""Defines an op of ours in PyTorch's dispatcher, so that it can be traced, and can run where no kernel takes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.custom_op(f"fusecut::{name}", run, mutates_args=(), schema=schema)
    torch.library.register_fake(f"fusecut::{name}", fake)
    return getattr(torch.ops.fusecut, name).default
