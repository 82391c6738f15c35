"""The process's one MLIR context, and how PyTorch's types and enums are spelled in the torch dialect."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch_mlir import ir
from torch_mlir._mlir_libs import _mlir
from torch_mlir._mlir_libs._torchMlir import register_dialect

from fusecut.dialects.dtypes import DTYPES
from fusecut.dialects.mlir.ops import Fusecut

# The integer codes of c10's ScalarType, Layout and MemoryFormat, by the name that a schema gives the type.
ENUM_CODES = {
    "ScalarType": {dtype: row.code for dtype, row in DTYPES.items() if row.code is not None},
    "Layout": {torch.strided: 0},
    "MemoryFormat": {
        torch.contiguous_format: 0,
        torch.preserve_format: 1,
        torch.channels_last: 2,
        torch.channels_last_3d: 3,
    },
}

# Lowering recurses along the longest chain of ops in a group, a few frames for each.
_RECURSION_LIMIT = 10_000
_lock = threading.RLock()


@cache
def _context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # worker threads would wait for the GIL that a Python pass holds
    register_dialect(context)
    context.load_all_available_dialects()
    with context:
        Fusecut.load()
    return context


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Compiling makes millions of objects that live on. Python would spend a third of the time looking them over."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and 200_000, 10, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def compiling() -> Iterator[ir.Context]:
    """Enters the context. One thread compiles at a time."""
    with _lock, _context() as context, ir.Location.unknown(), collecting_rarely():
        limit, packages = sys.getrecursionlimit(), _mlir.globals.dialect_search_modules
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        # The bindings would import a Python class for each op of torch-mlir, which takes a quarter of a second.
        _mlir.globals.dialect_search_modules = []
        try:
            yield context
        finally:
            _mlir.globals.dialect_search_modules = packages
            sys.setrecursionlimit(limit)
