"""Where a replay finds its tensors. A list of ops on the CPU stands for the CUDA graph, so these run anywhere."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusecut.dialects.tuning import Tuning
from fusecut.runtime import torch_api
from fusecut.runtime.graphs import allocator, capture, replayable, stream_capture
from fusecut.runtime.graphs.capture import Capture, Functions
from fusecut.runtime.graphs.placements import Way
from fusecut.runtime.graphs.pool import Pool
from fusecut.runtime.graphs.replayable import Replayable, Shape


class Graph(TorchDispatchMode):
    """A replay runs each op again, on the memory that it had."""

    def __init__(self, keep_graph=False):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.Tag.pointwise in op.tags:
            self.ops.append((op, args, result))
        return result

    def replay(self):
        for op, args, result in self.ops:
            result.copy_(op(*args))


@pytest.fixture(autouse=True)
def without_cuda(monkeypatch):
    buffers = []

    def empty(sizes, strides, dtype):
        buffers.append(torch.empty_strided(sizes, strides, dtype=dtype))
        return buffers[-1]

    @contextmanager
    def capturing(graph, pool):
        with graph:
            yield

    for owner, name, stand_in in [
        (torch.cuda, "CUDAGraph", Graph),
        (torch.cuda, "current_stream", lambda device: None),
        (torch.cuda, "graph_pool_handle", lambda: None),
        (torch_api, "current_stream", lambda device: 0),
        (stream_capture, "capturing", capturing),
        (stream_capture, "on_side_stream", lambda *args, **kwargs: nullcontext()),
        (stream_capture, "as_autograd_would", lambda device, record: record()),
        (allocator, "blocks_of", lambda pool: []),
        (replayable, "empty", empty),
        (capture, "Accumulation", lambda count: SimpleNamespace(takes=lambda parts: False, add_all=lambda parts: None)),
    ]:
        monkeypatch.setattr(owner, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)


def ways(half):
    return [row.way for row in half.placements.rows.values()]


def forward(args):
    """It saves an input, a weight, its result and a temporary."""
    x, weight = args
    result = (inner := x * weight).exp()
    return [result, x, weight, result, inner]


def backward(args):
    x, weight, result, inner, tangent = args
    return [tangent * result * weight, tangent * inner * x]


def test_a_step_reads_and_gives_the_callers_tensors():
    weight, tangent = torch.randn(4), torch.randn(4)
    functions = Functions(forward, backward, 1, range(4), (), (), 0, range(2))
    made = Capture(functions, [torch.randn(4), weight], {0}, [Shape.of(tangent)], Pool(), False, False)
    assert ways(made.forward) == [Way.COPIED, Way.PINNED, Way.COPIED]
    assert ways(made.backward) == [Way.REFRESHED, Way.PINNED, Way.REFRESHED, Way.PINNED, *[Way.COPIED] * 3]
    kept = []
    for x in torch.randn(2, 4):
        result, *saved = made.run_forward([x, weight])
        assert made.serves([*saved, tangent]) and not made.serves([x.clone(), *saved[1:], tangent])
        kept.append((x, result, made.run_backward([*saved, tangent])))
    for x, result, gradients in kept:
        expected, *saved = forward([x, weight])
        torch.testing.assert_close((result, gradients), (expected, backward([*saved, tangent])))
    assert made.forward.placements.moved([x, weight.clone()]) == [1]


def doubling(count):
    return Replayable(lambda args: [each * 2 for each in args], [Shape.of(torch.ones(4))] * count, None, None, None)


def test_a_lent_result_is_not_copied():
    (half := doubling(2)).plan_copies(None, {}, Tuning())
    lent = torch.zeros(4)
    first, second = half.replay([torch.ones(4), torch.ones(4)], lends={1: lent})
    assert first.tolist() == [2] * 4 and second is lent and not lent.any()


def test_redirected_tensors_are_not_copied_unless_a_kernel_could_not_read_them():
    addresses = []
    uses = SimpleNamespace(redirect_of=lambda storage: SimpleNamespace(point_at=addresses.append))
    (half := doubling(1)).plan_copies(uses, {}, Tuning(min_redirected_bytes=0, min_redirected_argument_bytes=0))
    assert ways(half) == [Way.REDIRECTED] * 2 and not half.placements.inward and not half.placements.outward
    (result,) = half.replay([x := torch.ones(4)])
    assert addresses == [x.data_ptr(), result.data_ptr()] and not half.placements.substitutes
    half.replay([strided := torch.arange(8.0)[::2]])
    (substitute,) = half.placements.substitutes
    assert addresses[2] == substitute.data_ptr() and torch.equal(substitute, strided)
