"""A compiled step of an optimizer, under a schedule."""

import pytest
import torch

import fusecut
from tests.support import noise, observing

QUICK = [("SGD", False), ("AdamW", True), ("RMSprop", False)]
NAMES = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax NAdam RAdam ASGD Rprop".split()  # noqa: SIM905
ALL = [("Muon", None), ("Adafactor", False), *((name, foreach) for name in NAMES for foreach in (False, True))]


@pytest.mark.parametrize(
    ("name", "foreach"), [pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow) for each in ALL]
)
def test_a_changing_rate_compiles_nothing(name, foreach, device):
    def train(wrap):
        torch.manual_seed(0)
        weight, counts = torch.nn.Parameter(noise(device, 8, 8)), []
        settings = {} if foreach is None else {"foreach": foreach}
        settings |= {} if name == "Rprop" else {"weight_decay": 0.1}
        optimizer = getattr(torch.optim, name)([weight], lr=0.1, **settings)
        step = wrap(optimizer.step)
        with observing() as observed:
            for number in range(1, 6):
                weight.grad, optimizer.param_groups[0]["lr"] = noise(device, 8, 8), 0.1 / number
                step()
                counts.append(len(observed.record.graphs))
        return weight, counts

    (ours, counts), (expected, _) = train(fusecut.compile), train(lambda step: step)
    # Muon orthogonalizes in bfloat16.
    torch.testing.assert_close(ours, expected, **{"atol": 5e-3, "rtol": 0} if name == "Muon" else {})
    # Adafactor reads numbers on the host in a loop, which newer versions of Dynamo leave to eager as a whole.
    assert counts[1] > 0 or (name == "Adafactor" and torch.__version__ >= "2.14")
    # torch 2.11 makes a constant of each float that no op takes just as it is.
    assert counts[1] == counts[-1] or torch.__version__ < "2.13"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo itself splits `add_` with `alpha`, and rounds twice")
def test_half_precision_is_rounded_once(device):
    compiled = fusecut.compile(lambda x, y, rate: x.add_(y, alpha=rate))
    with observing() as observed:
        for rate in (0.5, 0.7, 0.9):
            y = noise(device, 64, dtype=torch.bfloat16)
            x = -y * rate  # what is left of the sum is the product's rounding error
            expected = (x.float() + y.float() * rate).bfloat16()
            torch.testing.assert_close(compiled(x, y, rate), expected)
    assert len(observed.record.graphs) == 2


def clipped_steps(device, wrap, before=lambda weights, optimizer: None):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(noise(device, *shape)) for shape in [(600, 512), (8,), (520, 520), (16, 16)]]
    optimizer = torch.optim.AdamW(weights, foreach=True)

    def update():
        before(weights, optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        return norm

    step, norms = wrap(update), []
    with observing() as observed:
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            norms.append(step())
    return [weights, [each.grad for each in weights], norms], observed


def test_clipping_joins_the_update_and_the_norms_share_their_launches(thread_blocks):
    (ours, observed), (expected, _) = (clipped_steps(thread_blocks, wrap) for wrap in (fusecut.compile, lambda x: x))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)
    assert len(observed.record.graphs) == 1 and observed.launches.count("fusecut_pow_sum") == 3


def with_another_gradient(weights, optimizer):
    weights[1].grad = weights[1].grad * 2


def with_a_backward(weights, optimizer):
    weights[1].square().sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("before", [with_another_gradient, with_a_backward])
def test_an_update_after_other_changes_is_eagers(before, device):
    runs = (clipped_steps(device, wrap, before)[0] for wrap in (fusecut.compile, lambda x: x))
    torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5)
