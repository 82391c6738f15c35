"""Time and memory of a call, in seconds and bytes."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

# CUDA graphs warm up on one call, record on the next and replay from the third.
WARM_UP_CALLS = 5


class KernelTime(NamedTuple):
    name: str
    launches: float
    seconds: float


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(call: Call) -> None:
    for _ in range(WARM_UP_CALLS):
        call()


def wall_time(call: Call, *, calls: int = 1, rounds: int = 1, before_round: Call = lambda: None) -> float:
    """The median, over rounds, of the mean time of back-to-back calls."""
    samples = []
    for _ in range(rounds):
        before_round()
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples)


def host_time(call: Call, rounds: int = 3) -> float:
    """The median time until a call returns, starting from an idle GPU and not waiting for it."""
    samples = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def gpu_kernels(call: Call, calls: int) -> list[KernelTime]:
    """The kernels, copies and fills of one call, longest first.

    The profiler leaves later launches of the process slower, so take wall times before this.
    """
    synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            call()
        synchronize()
    durations = defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            durations[event.name].append(event.time_range.elapsed_us() / 1e6)
    if not durations:
        raise RuntimeError("the profiler saw no GPU kernel")
    kernels = []
    for name, samples in durations.items():
        # Rounded, because a record that the profiler drops must not look like a speed-up.
        launches = round(len(samples) / calls) or len(samples) / calls
        kernels.append(KernelTime(name, launches, launches * statistics.fmean(samples)))
    return sorted(kernels, key=lambda kernel: -kernel.seconds)


def profile_table(call: Call, calls: int = 3) -> str:
    host = host_time(call)
    kernels = gpu_kernels(call, calls)
    total = KernelTime("sum", sum(kernel.launches for kernel in kernels), sum(kernel.seconds for kernel in kernels))
    rows = [f"{row.seconds * 1e6:10.1f} {row.launches:6g}  {row.name[:160]}" for row in (total, *kernels)]
    return "\n".join([f"{'us':>10} {'calls':>6}  per step", f"{host * 1e6:10.1f} {'':6}  host", *rows])


def cpu_peak_bytes(call: Call) -> int:
    """The most tensor memory that one call holds at a time, beyond what was allocated before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def peak_memory(call: Call, model: torch.nn.Module) -> dict[str, float]:
    """Warm up, and return the peak in GiB, the model included. No gradients may be alive on entry."""
    release_memory()
    if next(model.parameters()).is_cuda:
        # Replaying a CUDA graph allocates nothing, so the peak has to cover the call that records it.
        torch.cuda.reset_peak_memory_stats()
        warm_up(call)
        return {
            "allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
        }
    resident = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return {"allocated_gib": (resident + cpu_peak_bytes(call)) / 2**30}
