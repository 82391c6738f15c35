import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.support import check, noise

ROWS, CLASSES = 64, 101


def rows_written(observed, half):
    return [r for node in observed.nodes(half) for r in node.results if r.layout and r.layout.numel == ROWS * CLASSES]


@pytest.mark.parametrize("settings", [{}, {"ignore_index": 3}, {"reduction": "none"}, {"label_smoothing": 0.1}])
def test_cross_entropy_writes_no_log_probabilities(device, settings):
    def make_args():
        return noise(device, ROWS, CLASSES, grad=True), torch.randint(CLASSES, (ROWS,), device=device)

    observed = check(lambda x, y: F.cross_entropy(x * 2, y, **settings), make_args, tolerance=1e-5)
    assert not rows_written(observed, "forward") and len(rows_written(observed, "backward")) == 1
    inner = [op.name for node in observed.nodes("backward") if node.body for op in node.body.nodes]
    assert ("aten.sum.dim_IntList" in inner) == ("label_smoothing" in settings)


def test_a_one_hot_row_may_have_its_position_outside(device):
    def fn(target, value):
        return torch.where(torch.arange(20, device=device) == target, value, 0.0).sum(-1, keepdim=True) + 1

    check(fn, lambda: (torch.tensor([[-1], [0], [19], [20]], device=device), noise(device, 4, 1)))


def test_a_moved_gather_still_checks_its_index():
    with pytest.raises(RuntimeError, match="out of bounds"):
        fusecut.compile(lambda x, i: (x.exp() + 1).gather(1, i))(torch.ones(2, 40), torch.tensor([[0], [40]]))
