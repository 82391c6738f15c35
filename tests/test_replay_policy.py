"""When a graph is captured, and for which tangents. CUDA is replaced by stand-ins, so these run anywhere."""

import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fusecut.dialects.target import for_gpu
from fusecut.dialects.tuning import Tuning
from fusecut.runtime import library_flags, torch_api
from fusecut.runtime.graphs import allocator, replayer, stream_capture, timing
from fusecut.runtime.graphs.capture import Capture, Functions
from fusecut.runtime.graphs.lanes import Lanes
from fusecut.runtime.graphs.placements import Placement, Placements, Way
from fusecut.runtime.graphs.pool import Lease
from fusecut.runtime.graphs.replayable import Shape
from fusecut.runtime.graphs.sized import Sized

# What the stand-ins report.
MACHINE = SimpleNamespace()


class StandIn(Capture):
    """Takes leases as a capture does. What it saves is the tensor that its forward returns last."""

    made, replays, gifts = [], [], []

    def __init__(self, functions, args, copied, tangents, pool, holds, gives):
        self.gifts.append(gives)
        self.made.append((tuple(args[0].shape), tangents[0].sizes))
        self.pool, self.stream, self.token = pool, 0, 1
        self.blocks = SimpleNamespace(claim=lambda: MACHINE.gradients_are_free) if gives else None
        self.number, self.spared = next(pool.numbers), pool.hold_only_what_is_lent()
        self.forward = SimpleNamespace(placements=SimpleNamespace(moved=lambda args: []))
        self.backward = SimpleNamespace(
            placements=SimpleNamespace(moved=lambda args: args[0].data_ptr() != self.address)
        )
        self.described, self.description, self.flags = [], (), library_flags.current()
        if holds:
            pool.held[self.number] = []

    def run_forward(self, args):
        saved = torch.ones(1)
        self.pool.leases[self.number] = StorageWeakRef(saved.untyped_storage())
        self.has_saved, self.address = True, saved.data_ptr()
        self.replays.append(f"f{self.number}")
        return [args[0], saved]

    def run_backward(self, args):
        self.has_saved = False
        self.replays.append(f"b{self.number}")


@pytest.fixture
def captures(monkeypatch):
    """For each capture, the sizes of its argument and of its tangent."""
    StandIn.made, StandIn.replays, StandIn.gifts = [], [], []
    event = SimpleNamespace(record=lambda: None, query=lambda: True)
    vars(MACHINE).update(gradients_are_free=True, is_idle=True, waits=[], free_bytes=1 << 40, device=0, observers=set())

    def exchange(device):
        previous, MACHINE.device = MACHINE.device, device
        return previous

    monkeypatch.setattr(torch_api, "exchange_device", exchange)
    monkeypatch.setattr(torch_api, "restore_device", exchange)
    monkeypatch.setattr(stream_capture, "becomes_idle", lambda _, wait: MACHINE.waits.append(wait) or MACHINE.is_idle)
    monkeypatch.setattr(allocator, "usual_peak", lambda device: 0)
    monkeypatch.setattr(allocator, "has_room", lambda device, nbytes: nbytes <= MACHINE.free_bytes)
    monkeypatch.setattr(allocator, "on_running_out", MACHINE.observers.add)
    monkeypatch.setattr(replayer, "_capturers", weakref.WeakSet())
    monkeypatch.setattr(replayer, "Capture", StandIn)
    monkeypatch.setattr(replayer.Replayer, "_may_replay", lambda self: True)
    monkeypatch.setattr(timing, "favour_a_graph", lambda *args: True)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch_api, "current_stream", lambda device: 0)
    monkeypatch.setattr(torch_api, "keeps_graph", lambda: False)
    return StandIn.made


def new_replayer(**changes):
    functions = Functions(lambda args: [args[0], torch.ones(1)], list, 1, [0], (), [0], 0)
    return replayer.Replayer(functions._replace(tuning=for_gpu(None).tuning, **changes))


def step(target, *sizes, layers=None, order=-1):
    """Gives the replays in it. `layers` has a parameter for each call."""
    StandIn.replays.clear()
    calls = [target.forward([torch.ones(size), layer]) for size, layer in zip(sizes, layers or [None] * len(sizes))]
    while calls:
        target.backward(calls.pop(order)[::-1])
    return " ".join(StandIn.replays)


def parameters(count):
    return [torch.nn.Parameter(torch.ones(1)) for _ in range(count)]


def test_the_fourth_call_with_some_sizes_is_captured(captures):
    target = new_replayer()
    for size in (5, 3, 5, 3, 5, 3, 5):
        assert not captures
        step(target, size)
    step(target, 3)
    step(target, 5)
    assert captures == [((5,), (5,)), ((3,), (3,))]


def rounded_sizes(args):
    return [Shape((len(args[0]),), (1,), torch.float32)]


def test_sizes_that_a_collator_rounds_are_captured_when_they_first_come(captures):
    target, sizes = new_replayer(tangents=rounded_sizes), (16, 40, 24, 8, 64, 13, 48)
    assert [bool(step(target, size)) for size in sizes] == [False] * 3 + [True, True, False, True]
    assert captures == [((size,), (size,)) for size in (8, 64, 48)]
    assert step(target, 8) == "f0 b0" and step(target, 16) == "f3 b3"


@pytest.mark.parametrize(("busy_ms", "steps"), [(10, 1), (38, 20), (60, None)])
def test_a_size_among_many_must_come_as_often_as_its_recording_takes_to_repay(busy_ms, steps, captures, monkeypatch):
    monkeypatch.setattr(timing, "_least", lambda timings: (0.04, 0.05))
    target = new_replayer(tangents=rounded_sizes, busy_seconds=lambda args: busy_ms / 1000 - 1e-9)
    for size in (8, 16, 24, 32, 40):
        step(target, size)
    assert next((number for number in range(1, 40) if step(target, 48)), None) == steps


def test_a_size_that_cannot_repay_yet_is_declined_until_the_call_before_its_recording(captures, monkeypatch):
    monkeypatch.setattr(timing, "_least", lambda timings: (0.04, 0.05))
    target = new_replayer(tangents=rounded_sizes, busy_seconds=lambda args: 0.038 - 1e-9)
    for size in (8, 16, 24, 32, 40):
        step(target, size)
    declined = [step(target, 48) or target.declines() for _ in range(20)]
    assert declined == [True] * 18 + [False, "f0 b0"]


def test_a_small_size_must_come_that_often_too_while_larger_ones_simply_run(captures, monkeypatch):
    monkeypatch.setattr(timing, "_least", lambda timings: (0.04, 0.05))
    target = new_replayer(tangents=rounded_sizes, busy_seconds=lambda args: 0.06 if len(args[0]) > 8 else 0.01)
    assert not any(step(target, size) for size in (16, 24, 32, 40, 48))
    assert [bool(step(target, 8)) for _ in range(6)] == [False] * 5 + [True]


def test_a_multiple_among_arbitrary_sizes_is_not(captures):
    target = new_replayer(tangents=rounded_sizes)
    assert not any(step(target, size) for size in range(9, 60))


def test_sizes_are_timed_alone_once_the_first_kept_the_gpu_busy(captures, monkeypatch):
    target = new_replayer(tangents=rounded_sizes)
    with monkeypatch.context() as patched:
        patched.setattr(timing, "favour_a_graph", lambda *args: False)
        assert not any(step(target, size) for size in (64, 72, 80, 88))
    assert [bool(step(target, 8)) for _ in range(4)] == [False] * 3 + [True]


def test_two_sizes_in_one_step_have_a_lane_each(captures):
    target = Lanes(new_replayer(tangents=rounded_sizes).functions)
    steps = [step(target, 8 * number, 64 * number) for number in range(1, 6)]
    assert steps == ["", "", "", "f0 f0 b0 b0", "f1 f1 b1 b1"]
    for size in range(1, 300):
        target.forward([torch.ones(size), None])
    assert len(target.lanes) == Tuning.max_lanes and len(target.waiting) == Tuning.max_recorded_calls


def test_tangents_are_not_taken_for_those_of_another_size(captures):
    target = new_replayer()
    for _ in range(6):
        step(target, 5, 3)
    assert not captures
    step(target, 3)
    step(target, 3)
    assert captures == [((3,), (3,))]


@pytest.mark.parametrize("layers", [parameters(3), parameters(1) * 3], ids=["three layers", "one layer thrice"])
def test_each_call_of_a_step_gets_a_capture(captures, layers):
    target = new_replayer()
    steps = [step(target, 5, 5, 5, layers=layers) for _ in range(4)]
    assert steps == ["", *["f0 f1 f2 b2 b1 b0"] * 3] and len(captures) == 3


def test_a_backward_that_would_overwrite_a_later_calls_saved_tensors_simply_runs(captures):
    target, layers = new_replayer(), parameters(3)
    assert [step(target, 5, 5, 5, layers=layers, order=0) for _ in range(3)][-1] == "f0 f1 f2 b2"


def test_layers_may_be_skipped_but_another_order_is_recorded_again(captures):
    target, layers = new_replayer(), parameters(3)
    for _ in range(2):
        step(target, 5, 5, 5, layers=layers)
    assert step(target, 5, 5, layers=layers[::2]) == "f0 f2 b2 b0"
    steps = [step(target, 5, 5, 5, layers=layers[::-1]) for _ in range(4)]
    assert steps == [*["f2 b2"] * 3, "f3 f4 f5 b5 b4 b3"]


def test_steps_of_two_sizes_take_turns_in_the_pool(captures):
    target, layers = new_replayer(), parameters(2)
    steps = [step(target, size, size, layers=layers) for size in (5, 3) * 6]
    assert steps[-2:] == ["f0 f1 b1 b0", "f2 f3 b3 b2"] and len(target.pool.held) == 2


def test_results_that_never_get_a_backward_add_no_captures(captures):
    target = new_replayer()
    for _ in range(4):
        step(target, 5)
    kept = [target.forward([torch.ones(5), None]) for _ in range(9)]
    assert len(captures) == 1 and len(kept) == 9 and not target.pool.held


def test_a_second_thread_stops_captures(captures):
    target = new_replayer()
    other = threading.Thread(target=step, args=(target, 5))
    other.start()
    other.join()
    for _ in range(6):
        step(target, 5)
    assert not captures


def test_a_thread_that_may_use_the_gpu_delays_captures(captures, tune):
    tune(calls_before_retry=1)
    target, done = new_replayer(), threading.Event()
    idle, busy = threading.Thread(target=done.wait), threading.Thread(target=lambda: done.wait(), name="loader")
    idle.start()
    assert stream_capture.thread_in_the_way() is None
    busy.start()
    with pytest.warns(UserWarning, match="thread 'loader'"):
        for _ in range(6):
            step(target, 5)
        done.set()
    assert not captures
    busy.join()
    for _ in range(2):
        step(target, 5)
    assert captures


@pytest.mark.parametrize("also_outside", [False, True])
def test_a_graph_that_only_backward_calls_is_captured_there(captures, also_outside):
    target = new_replayer()
    if also_outside:
        step(target, 5)
    for _ in range(6):
        x = torch.ones((), requires_grad=True)
        x.register_hook(lambda _: (step(target, 5), None)[1])
        x.sin().backward()
    assert bool(captures) != also_outside


@pytest.mark.parametrize("use", ["dropped", "kept", "two sizes"])
def test_only_gradients_that_each_step_drops_are_given_away(captures, use):
    target, kept = new_replayer(), []
    for number in range(10):
        results = target.forward([torch.ones(5 + (use == "two sizes" and number % 2)), None])
        kept += (target.backward(results[::-1]) or []) * (use == "kept")
        del results
    assert set(StandIn.gifts) == {use == "dropped"}


def test_gradients_that_the_allocator_withholds_are_copied_from_then_on(captures):
    target = new_replayer()
    assert [step(target, 5) for _ in range(5)][-1] == "f0 b0"
    MACHINE.gradients_are_free = False
    assert [step(target, 5) for _ in range(2)] == ["f0 b0"] * 2 and StandIn.gifts == [True, False]


def test_a_pool_with_gradients_in_it_takes_no_second_capture(captures):
    target, layers = new_replayer(), parameters(2)
    for layer in [layers[0]] * 5 + layers * 2:
        last = step(target, 5, layers=[layer])
    assert last and StandIn.gifts == [True, False, False]


def test_a_busy_device_delays_a_capture_and_is_waited_for_ever_more_rarely(captures):
    target, MACHINE.is_idle = new_replayer(), False
    for _ in range(20):
        step(target, 5)
    assert not captures and [number for number, wait in enumerate(MACHINE.waits) if wait] == [0, 1, 2, 4, 8, 16]
    MACHINE.is_idle = True
    assert step(target, 5) == "f0 b0"


def test_a_capture_waits_until_its_pool_fits_beside_the_usual_peak(captures):
    target, MACHINE.free_bytes = new_replayer(footprint=lambda args: 1 << 30), 1 << 30
    assert not any(step(target, 5) for _ in range(8))
    MACHINE.free_bytes = 2 << 30
    assert [step(target, 5) for _ in range(Tuning.calls_before_retry)][-1] == "f0 b0"


@pytest.mark.parametrize("cause", ["a larger call", "another graph", "out of memory", "a deleted model", None])
def test_captures_are_given_up_when_their_memory_is_needed(captures, cause):
    MACHINE.free_bytes = 10 << 30
    target, layers = new_replayer(footprint=lambda args: len(args[0]) << 30), parameters(1)
    assert [step(target, 5, layers=layers) for _ in range(4)][-1]
    step(target, 9 if cause == "a larger call" else 6, layers=layers)
    step(new_replayer(footprint=lambda args: (9 if cause == "another graph" else 1) << 30), 5)
    for observer in MACHINE.observers if cause == "out of memory" else ():
        observer(0)
    if cause == "a deleted model":
        layers.clear()
    assert any(sized.captures for sized in target.by_sizes.values()) == (cause is None)


def test_captures_stay_while_a_backward_needs_them(captures):
    target = new_replayer()
    for _ in range(4):
        step(target, 5)
    results = target.forward([torch.ones(5), None])
    target.release()
    target.backward(results[::-1])
    assert StandIn.replays[-1] == "b0"
    del results
    step(target, 5)
    assert len(captures) == 2


def test_a_graph_replays_on_its_own_device_whichever_is_current(captures, monkeypatch):
    target, current = new_replayer(device=1), []
    monkeypatch.setattr(replayer.Replayer, "_may_replay", lambda self: current.append(MACHINE.device) or True)
    assert [step(target, 5) for _ in range(4)][-1] == "f0 b0"
    assert set(current) == {1} and MACHINE.device == 0


def test_a_lease_lasts_while_a_view_or_the_storage_is_held_or_after_a_move():
    tensor = torch.ones(4)
    lease = Lease(tensor)
    for borrow in (lambda: tensor.detach()[1:], tensor.untyped_storage):
        held = borrow()
        assert not lease.expired()
        del held
        assert lease.expired()
    tensor.untyped_storage().resize_(0)
    assert not lease.expired()


def test_only_a_size_that_stays_displaces_another(captures, tune):
    tune(max_replayed_sizes=2)
    target = new_replayer()
    for size in (1, 2, *(3, 4) * 12):
        step(target, size)
    assert not captures
    assert [step(target, 3) for _ in range(12)][-1] == "f0 b0"


@pytest.mark.parametrize(("calls", "replays_at_last"), [(8, False), (40, True)])
def test_recordings_that_paid_are_not_counted(captures, calls, replays_at_last):
    target = new_replayer()
    for _ in range(2 * Tuning.max_recordings):
        for capture in (each for sized in target.by_sizes.values() for each in sized.captures.get((), ())):
            capture.forward.placements.moved = lambda args: [0]
        last = [step(target, 5) for _ in range(calls)][-1]
    assert bool(last) == replays_at_last


def test_other_library_flags_get_graphs_of_their_own(captures, request):
    request.addfinalizer(lambda: torch._C._set_cudnn_benchmark(False))
    target = new_replayer()
    for count, benchmark in enumerate((False, True), 1):
        torch._C._set_cudnn_benchmark(benchmark)
        for _ in range(4):
            step(target, 5)
        assert len(captures) == count


@pytest.mark.parametrize(
    ("host_ms", "device_ms", "result_mib", "gradient_mib", "pays"),
    [
        (28, 58, 0, 100, True),
        (20, 58, 0, 100, False),
        (28, 58, 0, 2000, False),
        (45, 58, 0, 2000, True),
        (8, 17, 0, 400, True),
        (12, 17, 400, 0, False),
        (15, 17, 400, 0, True),
    ],
)
def test_memory_that_a_graph_would_double_raises_the_bar(host_ms, device_ms, result_mib, gradient_mib, pays):
    def timed(host_ms, device_ms):
        made = timing.Timing()
        made.host, made.events = host_ms / 1000, [(SimpleNamespace(elapsed_time=lambda end: device_ms), None)]
        made.result_bytes = result_mib << 20
        return made

    for held_up in (timed(9 * host_ms, device_ms), timed(host_ms, 9 * device_ms)):
        timings = [held_up, timed(host_ms, device_ms)]
        assert timing.favour_a_graph(timings, 0, gradient_mib << 20, Tuning()) == pays


def test_a_broadcast_argument_is_copied_once_for_each_distinct_element():
    table, mask = Placements(1), torch.arange(3.0)[:, None].expand(2, 3, 4)
    table.rows[0] = Placement(Way.COPIED, buffer := torch.empty_strided(mask.shape, mask.stride()))
    table.settle()
    table.copy_in([mask])
    assert torch.equal(buffer, mask)
    sized = Sized(args := [mask, torch.ones(4, 4)[:, ::2]], [], Tuning())
    sized.moving.update([0, 1])
    assert sized.copied(args, ()) == {0}
