"""Describes the hardware and the runtime that a module is compiled for. Passes take it from the module."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusecut.dialects.tuning import Tuning


@dataclass(frozen=True)
class Processor:
    """A GPU or a CPU. Its rates are estimates, which are only compared with each other."""

    # The code generator for its kernels.
    generator: str
    # Whether its kernels run as thread blocks.
    has_thread_blocks: bool
    # Whether matmuls and convolutions in half precision are worth reshaping for it.
    has_tensor_cores: bool
    # Streaming multiprocessors, or cores.
    multiprocessors: int
    launch_seconds: float
    bytes_per_second: float
    # Simple instructions a second, over all lanes.
    scalar_rate: float
    # Half-precision floating-point operations a second in a library call.
    matrix_rate: float
    # Bytes of a row that can be read a second time for nothing.
    cache_bytes: int
    # What generated attention multiplies tiles with: `wgmma`, `mma`, or nothing. And a thread block's shared memory.
    matrix_instruction: str = ""
    shared_bytes: int = 0
    # To or from pinned host memory. It is 0 where there is nowhere to offload to.
    link_bytes_per_second: float = 0.0
    # What feeds generated matmuls: `tma`, or nothing, which leaves all matmuls to the library.
    matmul_pipeline: str = ""

    @property
    def rows_to_fill(self) -> int:
        """The independent rows that it takes to keep it busy."""
        return 2 * self.multiprocessors


# As measured on an H100 SXM. It stands for the GPU where there is none to ask, as in an export from a CPU.
H100 = Processor("cuda", True, True, 132, 3e-6, 2.8e12, 2.5e13, 6e14, 1 << 17, "wgmma", 227 << 10, 4.1e10, "tma")
# A few AVX2 cores. It is not read from the machine, so that the order of a sum does not depend on the core count.
CPU = Processor("cpu", False, False, 4, 5e-6, 4e10, 2e11, 3e11, 1 << 20)
# The share of its memory's peak rate that an H100 reaches in a copy.
_REACHED_BANDWIDTH = 0.835
# The first driver that reads the PTX of generated matmuls.
_WITH_PTX_8_6 = 12070


@dataclass(frozen=True)
class Target:
    gpu: Processor = H100
    cpu: Processor = CPU
    # The PTX that kernels are written in. The driver compiles it for every later GPU, and IREE crashes on `sm_90`.
    architecture: str = "sm_80"
    # The operands that a kernel may have, where its runtime passes fewer than CUDA does; else 0.
    max_operands: int = 0
    # Whether PyTorch, with its generator and its libraries, is there when the program runs.
    has_generator: bool = True
    tuning: Tuning = field(default_factory=Tuning)

    def processor(self, device: str) -> Processor:
        return self.gpu if device.startswith("cuda") else self.cpu


_assumed: list[Target] = []
_tunings = [Tuning()]


@contextmanager
def assuming(target: Target) -> Iterator[None]:
    """Graphs that any thread compiles in the block are compiled for `target`. Tests run GPU passes on a CPU so."""
    _assumed.append(target)
    try:
        yield
    finally:
        _assumed.remove(target)


@contextmanager
def tuned(**thresholds: Any) -> Iterator[None]:
    """The same for fields of `Tuning`. The others stay as an enclosing block has set them."""
    _tunings.append(replace(_tunings[-1], **thresholds))
    try:
        yield
    finally:
        _tunings.pop()


def for_gpu(device: torch.device | None) -> Target:
    """The target of a graph that uses this GPU, or none."""
    hardware = _assumed[-1] if _assumed else Target() if device is None else Target(_described(device))
    return replace(hardware, tuning=_tunings[-1])


def _described(device: torch.device) -> Processor:
    found = torch.cuda.get_device_properties(device)
    share, is_hopper = found.multi_processor_count / H100.multiprocessors, (found.major, found.minor) == (9, 0)
    # The clock is in kHz, and memory moves the bus's bits twice in each cycle.
    peak = 2e3 * found.memory_clock_rate * found.memory_bus_width / 8
    return replace(
        H100,
        multiprocessors=found.multi_processor_count,
        bytes_per_second=float(f"{peak * _REACHED_BANDWIDTH:.1e}") or H100.bytes_per_second,
        scalar_rate=H100.scalar_rate * share,
        matrix_rate=H100.matrix_rate * share / (1 if found.major >= 9 else 2),  # Hopper doubled the rate of each
        matrix_instruction="wgmma" if is_hopper else "mma",
        matmul_pipeline="tma" if is_hopper and _driver_version() >= _WITH_PTX_8_6 else "",
        shared_bytes=found.shared_memory_per_block_optin,
        link_bytes_per_second=H100.link_bytes_per_second / (1 if found.major >= 9 else 2),  # PCIe 5, or 4
    )


def _driver_version() -> int:
    from cuda.bindings import driver

    return driver.cuDriverGetVersion()[1]
