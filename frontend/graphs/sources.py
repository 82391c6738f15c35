"""Finds the user's line in the stack trace of an FX node."""

from __future__ import annotations

import os
import re
from functools import lru_cache

import torch

from fusecut.dialects.ir.graph import Source

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@lru_cache(maxsize=1 << 12)
def source_of(stack_trace: str | None) -> Source | None:
    """The innermost frame outside PyTorch itself."""
    frames = [Source(file, int(line)) for file, line in re.findall(r'File "(.*)", line (\d+)', stack_trace or "")]
    outside = [frame for frame in frames if not frame.file.startswith(_TORCH_FOLDER)]
    return (outside or frames)[-1] if frames else None
