"""A generated kernel as a callable. It picks a variant for each call's sizes and addresses, compiling it if need be."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch.autograd import profiler

from fusecut.codegen.iree import compiler
from fusecut.codegen.kernel import launch
from fusecut.codegen.kernel.cuda_threads import ALIGNMENT
from fusecut.codegen.kernel.variant import Variant, skew_symbol
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.graph import Node, Source
from fusecut.dialects.loops.body import Body
from fusecut.dialects.memo import Memo
from fusecut.runtime import cuda, trace
from fusecut.runtime.graphs import redirects

_MAX_REMEMBERED_SIZES = 2048
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class KernelWarning(UserWarning):
    """A kernel failed to compile, and its ops run in PyTorch."""


class Variants:
    """The variants of all kernels with one structure, so that equal layers are scheduled once."""

    def __init__(self, name: str, bodies: Sequence[Body]) -> None:
        self.name, self.bodies = name, bodies
        self.device = torch.device(bodies[0].device)
        self.architecture = compiler.architecture(self.device.type, bodies[0].target)
        self.made: dict[tuple[int, ...], list[Variant]] = {}
        self.binders: dict[tuple[Variant, int], launch.Binder] = {}
        self.warned = False
        # The launches, by the kernels that can share them. Equal layers bind once.
        self.bound: dict[tuple, dict[tuple, Callable[..., bool]]] = {}

    def make(self, values: Mapping[str, int], misaligned: tuple[int, ...]) -> Variant:
        raise NotImplementedError

    def serving(self, values: Mapping[str, int], misaligned: tuple[int, ...] = ()) -> Variant:
        with _lock:
            made = self.made.setdefault(misaligned, [])
            variant = next((variant for variant in made if variant.serves(values)), None)
            if variant is None:
                made.append(variant := self.make(values, misaligned))
        return variant

    def submit(self, variant: Variant) -> None:
        for dispatch in variant.dispatches:
            compiler.submit(dispatch.source, self.architecture)

    @compiler.stopping_on_ctrl_c()
    def load(self, variant: Variant, arity: int, misaligned: tuple[int, ...]) -> launch.Binder:
        self.submit(variant)
        elements = sum(body.rows * body.columns for body in self.bodies)
        binder = launch.binder(variant, self.device, self.architecture, arity, elements, misaligned)
        return self.binders.setdefault((variant, arity), binder)


shared_variants: Memo[Variants] = Memo(4096)


class Kernel:
    """Call it with the op's operands, then its results, then the value of each of `symbols`."""

    def __init__(
        self,
        variants: Variants,
        arity: int,
        symbols: Sequence[str],
        source: Source | None,
        fallback: Callable[[], Callable[..., Any]],
    ) -> None:
        self.variants, self.name, self.arity, self.symbols = variants, variants.name, arity, symbols
        self.source, self.fallback = source, fallback
        # By the values of the size symbols, and then of any skews. Binding also writes the kernel into a dump.
        self.bound = variants.bound.setdefault((arity, source, *symbols, os.environ.get("FUSECUT_DUMP")), {})

    @classmethod
    def of(cls, node: Node, variants: Variants, fallback: Callable[[], Callable[..., Any]]) -> Self:
        return cls(variants, len(node.operands) + len(node.results), sorted(node.symbols), node.source, fallback)

    @property
    def has_failed(self) -> bool:
        return self.variants.warned

    def prepare(self) -> None:
        if self.variants.device.type == "cpu":
            compiler.submit(launch.parallel_for_source(), "cpu")
        if not self.variants.made:
            self.variants.submit(self.variants.serving(expr.example_values(self.symbols)))

    def __call__(self, *args: Any) -> None:
        run = self.bound.get(args[self.arity :]) or self._bind(args, ())
        if not (self._run_profiled(run, args) if profiler._is_profiler_enabled else run(*args)):
            self._run_misaligned(args)
        if trace.recorders and run.__name__ == "run":
            trace.note(self.name)
            for uses in redirects.watching:
                uses.note_kernel(args)

    def _run_profiled(self, run: Callable[..., bool], args: tuple) -> bool:
        """The profiler sees a CUDA kernel by itself, but not one on the CPU."""
        if self.variants.device.type != "cpu":
            return run(*args)
        with profiler.record_function(self.name):
            return run(*args)

    def _run_misaligned(self, args: tuple) -> None:
        device = self.variants.device
        tensors = ((n, arg) for n, arg in enumerate(args[: self.arity]) if getattr(arg, "device", None) == device)
        skews = tuple((n, skew // arg.itemsize) for n, arg in tensors if (skew := arg.data_ptr() % ALIGNMENT))
        (self.bound.get((*args[self.arity :], *skews)) or self._bind(args, skews))(*args)

    def _bind(self, args: tuple, skews: tuple[tuple[int, int], ...]) -> Callable[..., bool]:
        if len(self.bound) >= _MAX_REMEMBERED_SIZES:
            self.bound.clear()
        self.bound[*args[self.arity :], *skews] = run = self._launch_for(args[self.arity :], skews)
        return run

    def _launch_for(self, sizes: tuple, skews: tuple[tuple[int, int], ...]) -> Callable[..., bool]:
        variants = self.variants
        values = dict(zip(self.symbols, sizes)) | {skew_symbol(buffer): skew for buffer, skew in skews}
        misaligned = tuple(buffer for buffer, _ in skews)
        variant = variants.serving(values, misaligned)
        try:
            bind = variants.binders.get((variant, self.arity)) or variants.load(variant, self.arity, misaligned)
        except compiler.CompileError as error:
            return self._give_up(error)
        _dump(variant, variants.architecture)
        return bind(values, f"in the kernel for {self.source}" if self.source else "in a fused kernel")

    @compiler.stopping_on_ctrl_c()
    def _give_up(self, error: compiler.CompileError) -> Callable[..., bool]:
        try:
            compiler.wait(launch.parallel_for_source(), "cpu")
        except compiler.CompileError:
            compiler.stop()  # which forgets the failures, so that the next call tries again
            raise RuntimeError(f"fusecut cannot compile any kernel: {error}") from error
        if not self.variants.warned:
            self.variants.warned = True
            message = f"the kernel for {self.source or 'some ops'} failed to compile, and runs in PyTorch: {error}"
            warnings.warn(message, KernelWarning, stacklevel=1)
        fallback = self.fallback()

        def in_pytorch(*args: Any) -> bool:
            fallback(*args)
            return True

        return in_pytorch


class AligningKernel(Kernel):
    """For tiles, which are copied 16 bytes at a time: a misaligned operand is moved first."""

    def _run_misaligned(self, args: tuple) -> None:
        run = self.bound.get(args[self.arity :]) or self._bind(args, ())
        run(*(_aligned(arg) if isinstance(arg, torch.Tensor) else arg for arg in args))


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.detach().as_strided([extent], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _dump(variant: Variant, architecture: str) -> None:
    folder = os.environ.get("FUSECUT_DUMP")
    for dispatch in variant.dispatches if folder else ():
        path = Path(
            folder or "", "kernels", f"{dispatch.name}-{compiler.disk.key(dispatch.source)[:8]}.mlir"
        ).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dispatch.source, encoding="utf-8")
        if architecture != "cpu":
            ptx, _ = cuda.ptx_and_shared_bytes(compiler.wait(dispatch.source, architecture))
            path.with_suffix(".ptx").write_bytes(ptx)
