"""Backends compete by the times that they offer, also for groups with a matmul or attention as their root."""

import pytest
import torch
import torch.nn.functional as F

from fusecut.codegen.backends import registry
from fusecut.codegen.backends.base import Backend
from fusecut.dialects.ir import graph
from fusecut.runtime import trace
from tests.support import check, noise


class Interpreted:
    """Runs a group's ops one by one."""

    name, has_failed = "interpreted", False

    def __init__(self, node, run):
        self.symbols, self.run = sorted(node.symbols), run

    def prepare(self):
        pass

    def __call__(self, *args):
        trace.note(self.name)
        self.run(*args)


class Rooted(Backend):
    def roots(self, target, device):
        return graph.ROOTS

    def __init__(self, offer):
        self.offer = offer

    def can_run(self, node, target):
        return node.root is not None and node.target == graph.GROUP

    def seconds(self, node, target):
        return self.offer

    def generate(self, node, target, fallback):
        return Interpreted(node, fallback())


@pytest.fixture
def offering():
    before = list(registry.BACKENDS)
    yield registry.BACKENDS.append
    registry.BACKENDS[:] = before


def matrices(device, grad=False):
    return lambda: [noise(device, 16, 16, grad=grad) for _ in range(2)]


def rooted(observed, half=None):
    return [node for node in observed.nodes(half) if node.root]


@pytest.mark.parametrize(("offer", "groups"), [(1e-9, 1), (1.0, 0)])
def test_an_epilogue_joins_its_matmul_only_where_that_is_faster(offer, groups, offering, device):
    offering(Rooted(offer))
    observed = check(lambda x, w: F.gelu(x @ w) + x, matrices(device), tolerance=1e-4)
    assert len(rooted(observed)) == observed.launches.count("interpreted") == groups
    assert all(len(node.results) == 1 for node in rooted(observed))


def test_a_root_is_written_where_another_op_reads_it(offering, device):
    offering(Rooted(1e-9))
    (group,) = rooted(check(lambda x, w: ((y := x @ w).sin() * 2, y), matrices(device), tolerance=1e-4))
    assert len(group.results) == 2


def test_no_group_closes_a_cycle(offering, device):
    offering(Rooted(1e-9))
    groups = rooted(check(lambda x, w: ((y := x @ w) + y @ w).sin(), matrices(device), tolerance=1e-3))
    assert [sum(op.target == graph.MATMUL for op in group.body.nodes) for group in groups] == [1, 1]


def test_the_cut_need_not_write_a_root(offering, device):

    offering(Rooted(1e-9))
    observed = check(lambda x, w: (x @ w).clamp(-1, 1).sum(1), matrices(device, grad=True), tolerance=1e-4)
    (group,) = rooted(observed, "forward")
    assert not [each for each in group.results if each.layout.dtype == torch.float32 and each.layout.rank == 2]


def test_attention_as_a_root(offering, tune):
    offering(Rooted(1e-9))
    tune(min_blocked_scores=0)

    def fn(q, k):
        return ((q @ k.mT).tanh().softmax(-1) @ k).sin() * 2

    (group,) = rooted(check(fn, lambda: [noise("cpu", 1, 2, 70, 8) for _ in range(2)], tolerance=1e-4))
    assert group.root.target == graph.ATTENTION


def test_the_least_offer_wins(offering, device):
    class Cheaper(Rooted):
        def can_run(self, node, target):
            return node.target == graph.GROUP

    for offer, wins in ((1.0, False), (1e-9, True)):
        offering(Cheaper(offer))
        torch.compiler.reset()
        observed = check(lambda x, w, n=offer: x.sin() * w + n, matrices(device))
        assert ("interpreted" in observed.launches) == wins
