"""Programs that broke a PyTorch compiler."""

import pytest
import torch

import fusecut
from tests.reported_cases import CASES, FOLLOW_UPS, RNG_INVARIANTS
from tests.support import assert_same_call, observing

UNCOMPILED = {
    "write_through_windows_with_gaps": "unfold",
    "overlapping_inputs_both_written": "overlaps",
    "strided_read_after_write_to_strided_input": "as_strided",
    "inputs_start_overlapping_on_a_later_call": "overlaps",
}


def on(device, factory):
    with torch.device(device):
        return factory()


@pytest.mark.parametrize("name", [name for name in CASES if name not in RNG_INVARIANTS])
def test_matches_eager(name, device):
    fn, _ = on(device, CASES[name])
    compiled = fusecut.compile(fn, fullgraph=True, fuse_single_ops=True)
    follow_ups = FOLLOW_UPS.get(name, list)
    with observing() as observed:
        assert_same_call(compiled, fn, lambda: on(device, CASES[name])[1])
        for number in range(len(follow_ups())):
            assert_same_call(compiled, fn, lambda number=number: on(device, follow_ups)[number])
    if name in UNCOMPILED:
        (reason,) = observed.record.reasons
        assert UNCOMPILED[name] in reason
    else:
        assert observed.launches and not observed.record.reasons


@pytest.mark.parametrize("name", RNG_INVARIANTS)
def test_random_invariant(name, device):
    fn, args = on(device, CASES[name])
    with observing() as observed:
        assert RNG_INVARIANTS[name](args, fusecut.compile(fn, fullgraph=True)(*args))
    assert observed.launches and not observed.in_pytorch()
