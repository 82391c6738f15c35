"""Small programs that broke a PyTorch compiler, each written after a public bug report.

``CASES[name]()`` returns ``(fn, args)``. Compare outputs, inputs (and their bases) and gradients with eager.

* Call the factory once per run and never clone the arguments: shared storage, offsets and strides are the point.
* Compare with ``equal_nan=True``.
* The tables at the bottom give later calls to the same compiled function, and checks for the random cases.
"""

import math

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

CASES = {}


def case(factory):
    CASES[factory.__name__] = factory
    return factory


def ramp(*shape, start=1.0, step=1.0, dtype=torch.float32):
    """Distinct, evenly spaced values, so a misplaced element is easy to spot."""
    values = start + step * torch.arange(math.prod(shape), dtype=torch.float64)
    return values.reshape(shape).to(dtype, copy=True)


def noise(*shape, seed=0):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return drawn.to(torch.get_default_device())


@torch.library.custom_op("bug_cases::decay_and_count", mutates_args=("level", "count"))
def decay_and_count(level: torch.Tensor, count: torch.Tensor) -> None:
    level.mul_(0.5)
    count.add_(1.0)


@torch.library.custom_op("bug_cases::store_gap", mutates_args=("dest",))
def store_gap(dest: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> None:
    dest.copy_(high - low)


# Input mutation, aliasing and views


@case
def write_through_windows_with_gaps():
    def fn(signal):
        signal.unfold(0, 2, 4).neg_()
        return signal + 0.5

    return fn, (ramp(11),)


@case
def overlapping_inputs_both_written():
    def fn(table, row):
        row.sub_(4.0)
        table.mul_(table)
        return table.sum(0) + row

    table = ramp(3, 4)
    return fn, (table, table[1])


@case
def matmul_accumulator_input_left_intact():
    def fn(offset, left, right):
        return torch.addmm(offset, left, right), offset - 1.0

    return fn, (ramp(3, 5, start=50.0), ramp(3, 4), ramp(4, 5, step=-0.5))


# Reinplacing


@case
def scatter_result_outlives_reset_of_input():
    def fn(cache, column):
        patched = torch.select_scatter(cache, column, 1, 2)
        cache.fill_(-1.0)
        return patched

    return fn, (ramp(3, 4), ramp(3, start=100.0))


@case
def indexed_add_onto_broadcast_rows():
    def fn(bias, rows, updates):
        return (bias * 2.0).expand(5, 3).index_add(0, rows, updates)

    return fn, (ramp(1, 3), torch.tensor([4, 1]), ramp(2, 3, start=10.0))


# Mutating custom ops (auto_functionalized)


@case
def custom_op_writes_two_slices_of_one_buffer():
    def fn(level, count, report):
        decay_and_count(level, count)
        store_gap(report, count[1], level[0])
        return report * 2.0

    state = ramp(2, 2, 4)
    return fn, (state[0], state[1], torch.zeros(4))


# Partitioning and recomputation


@case
def gradient_needs_buffer_value_from_before_update():
    def fn(weight, running):
        out = (weight * running.cos()).sin()
        running.add_(1.0)
        return out

    return fn, (noise(4, 3).requires_grad_(), noise(4, 3, seed=1))


# Random numbers and checkpointing


@case
def recomputed_dropout_reuses_forward_mask():
    def thin(t):
        return F.dropout(t * 3.0, 0.4, training=True)

    # Run this one under the smallest memory budget too.
    def fn(plain, checkpointed):
        return thin(plain), checkpoint(thin, checkpointed, use_reentrant=False)

    return fn, (ramp(8, 16).requires_grad_(), ramp(8, 16).requires_grad_())


@case
def independent_draws_keep_program_order():
    def fn(wide, narrow):
        first = F.dropout(wide, 0.25, training=True)
        second = F.dropout(narrow, 0.25, training=True)
        third = F.dropout(narrow, 0.25, training=True)
        # Consumed in the opposite order, to tempt a scheduler.
        return third * 2.0, second * 2.0, first * 2.0

    return fn, (ramp(32, 32), ramp(128))


# Dtypes


@case
def explicit_half_round_trip_rounds():
    def fn(x):
        return (x - x.half().float()) * 4096.0

    return fn, (ramp(3, 7, start=1.0003, step=0.3337),)


@case
def float64_stays_float64():
    def fn(precise, coarse):
        return (precise - coarse) * 2.0**40

    precise = ramp(6, step=2.0**-40, dtype=torch.float64)
    return fn, (precise, torch.ones(6))


@case
def remainder_takes_sign_of_divisor():
    def fn(top, bottom):
        return top % bottom, top // bottom, torch.fmod(top, bottom), top % 2.5

    top = torch.tensor([-11, -6, -1, 0, 5, 13], dtype=torch.int32)
    bottom = torch.tensor([[4], [-3]], dtype=torch.int64)
    return fn, (top, bottom)


# NaN and infinity


@case
def nan_wins_arg_reductions():
    def fn(scores):
        return scores.argmax(1), scores.argmin(1), scores.amax(1)

    scores = noise(4, 19)
    scores[0, 0] = scores[1, 9] = scores[2, 18] = math.nan
    scores[1, 3] = math.inf
    scores[3, 5] = -math.inf
    return fn, (scores,)


@case
def softmax_of_very_negative_rows():
    def fn(logits, penalty):
        return torch.softmax(logits + penalty, -1)

    penalty = torch.zeros(3, 10)
    penalty[0] = -512.0
    penalty[1] = torch.finfo(torch.float32).min
    penalty[2, 4:] = -math.inf
    return fn, (ramp(3, 10, step=0.25).requires_grad_(), penalty)


# Empty and 0-d tensors


@case
def reductions_over_an_empty_axis():
    def fn(nothing, base):
        joined = torch.cat([nothing, base], 1)
        return nothing.sum(1), nothing.prod(1), nothing.sum(0), joined * 2.0

    return fn, (torch.zeros(3, 0, requires_grad=True), ramp(3, 2).requires_grad_())


# Strides


@case
def strided_read_after_write_to_strided_input():
    def fn(every_third):
        every_third.mul_(10.0)
        return every_third.as_strided((2,), (3,)) + 1.0

    return fn, (ramp(18)[::3],)


# Guards


@case
def inputs_start_overlapping_on_a_later_call():
    def fn(written, read):
        written.add_(100.0)
        return read - written

    return fn, (ramp(6), ramp(6, start=4.0))


def _overlapping_pair():
    pool = ramp(9)
    return pool[:6], pool[3:]


# name -> factory of further argument tuples, to pass in order to the *same* compiled function.
FOLLOW_UPS = {
    "inputs_start_overlapping_on_a_later_call": lambda: [_overlapping_pair()],
}


def _masks_agree(args, outputs):
    grads = torch.autograd.grad([o.sum() for o in outputs], args, retain_graph=True)
    return all(torch.allclose(g * a, o) for g, a, o in zip(grads, args, outputs))


def _draws_differ(args, outputs):
    return not torch.equal(outputs[0], outputs[1])


# name -> check(args, outputs) that holds under any generator. These are the only cases that draw
# random numbers; use the checks in place of value comparison if the stream is not eager's.
RNG_INVARIANTS = {
    "recomputed_dropout_reuses_forward_mask": _masks_agree,
    "independent_draws_keep_program_order": _draws_differ,
}
