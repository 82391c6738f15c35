import pytest
import torch
import torch.nn.functional as F

from fusecut.dialects import facts
from sweeps.forcing import every_rewrite
from tests.support import check, noise

# The pass takes only halves. In another order a convolution rounds other partial sums, whose unit in the last place is
# 2**-5 for the gradients here of up to 64.
TOLERANCE = 4e-2


def network(x, first, second, scale):
    hidden = F.batch_norm(F.conv2d(x, first, padding=1), None, None, scale, training=True).relu()
    pooled = F.max_pool2d(hidden, 2)
    out = F.conv2d(pooled, second, padding=1) + pooled
    return out, out.flatten(1).softmax(-1), hidden[:, 1].sin()


def arguments(device, dtype=torch.float32):
    shapes = (2, 3, 8, 8), (8, 3, 3, 3), (8, 8, 3, 3), (8,)
    return lambda: [(noise(device, *shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]


def image_orders(observed):
    convolutions = [node for node in observed.nodes() if node.target in facts.CONVOLUTIONS]
    assert len(convolutions) == 4
    return {node.arg("input").layout.order for node in convolutions}


def test_convolutions_run_channels_last_and_results_keep_eagers_strides(device):
    with every_rewrite():
        assert image_orders(check(network, arguments(device, torch.float16), tolerance=TOLERANCE)) == {(0, 2, 3, 1)}


def test_one_dimension_and_groups(device):
    def fn(x, first, second):
        hidden = F.conv1d(x, first, stride=2, padding=1, groups=2).relu()
        return F.conv_transpose1d(hidden, second, stride=2, output_padding=1, dilation=2), hidden.mT.sin()

    shapes = (2, 4, 17), (8, 2, 3), (8, 4, 3)
    with every_rewrite():
        observed = check(
            fn, lambda: [noise(device, *each, dtype=torch.float16, grad=True) for each in shapes], tolerance=TOLERANCE
        )
    assert all(order[-1] == 1 and len(order) == 4 for order in image_orders(observed))


def test_groups_with_a_wide_window_stay_as_they_are(device):
    def fn(x, weight):
        return F.conv2d(F.conv2d(x, weight, groups=2).relu(), weight, groups=2).sin()

    shapes = (2, 4, 16, 16), (4, 2, 8, 8)
    with every_rewrite():
        observed = check(
            fn, lambda: [(noise(device, *each).half() / 8).requires_grad_() for each in shapes], tolerance=TOLERANCE
        )
    assert image_orders(observed) == {(0, 1, 2, 3)}


def test_float32_stays_as_it_is(device):
    assert image_orders(check(network, arguments(device), tolerance=2e-3)) == {(0, 1, 2, 3)}


BIASED = {
    "1-d": (lambda x, w, b: F.conv1d(x[:, :, 0], w[:, :, 0], b).tanh(), True),
    "2-d": (lambda x, w, b: F.conv2d(x, w, b).tanh(), True),
    "depthwise": (lambda x, w, b: F.conv2d(x, w[:, :1], b, groups=4).tanh(), True),
    "transposed, with a strided bias": (lambda x, w, b: F.conv_transpose2d(x, w[:, :2], b[::2]).tanh(), True),
    "only the bias is trained": (lambda x, w, b: F.conv2d(x.detach(), w.detach(), b).tanh(), True),
    "returned": (lambda x, w, b: F.conv2d(x, w, b), False),
    "no kernel is next to it": (lambda x, w, b: F.conv2d(F.conv2d(x, w, b), w), False),
}


@pytest.mark.parametrize("name", BIASED)
def test_a_bias_joins_the_kernels_next_to_its_convolution(name, device):
    fn, fires = BIASED[name]
    shapes = (2, 4, 8, 8), (4, 4, 3, 3), (4,)
    with every_rewrite():
        observed = check(
            fn, lambda: [noise(device, *each, grad=True) for each in shapes], kernels=fires, tolerance=1e-3
        )
    calls = [node for node in observed.nodes() if node.target in facts.CONVOLUTIONS]
    biased = [node for node in calls if node.arg("bias") or node.arg("output_mask", [False])[-1]]
    assert len(biased) == (0 if fires else 2)


def test_a_group_norm_between_convolutions_transposes_nothing(device):
    def fn(x, first, second, scale):
        hidden = F.group_norm(F.conv2d(x, first, padding=1), 2, scale, scale)
        return F.conv2d(F.silu(hidden), second, padding=1).sum((2, 3))

    with every_rewrite():
        observed = check(fn, arguments(device, torch.float16), tolerance=TOLERANCE, fuse_single_ops=True)
    images = (each.layout for node in observed.nodes() for each in node.results if each.layout and not node.is_view)
    assert {each.order[-1] for each in images if each.sizes == (2, 8, 8, 8) and each.dtype.is_floating_point} == {1}
