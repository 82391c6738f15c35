"""Code at which Dynamo would break the graph for no need, beside code at which it must."""

import pytest
import torch
import torch.nn.functional as F

import fusecut
from tests.support import check, noise, observing


def layers(skips):
    def run(x):
        for _ in range(3):
            draw = torch.rand([])
            if skips(draw):
                continue
            x = x.sin() * 2
        return x

    return run


@pytest.mark.parametrize("skips", [lambda draw: draw < 0.0, lambda draw: draw >= 0])
def test_a_branch_on_a_draw_that_can_go_one_way_breaks_no_graph(skips, device):
    x = noise(device, 8, 8)
    torch.testing.assert_close(fusecut.compile(layers(skips), fullgraph=True)(x), layers(skips)(x))


@pytest.mark.parametrize(
    "skips",
    [
        lambda draw: draw < 0.5,
        lambda draw: draw.sub_(2) < 0,
        lambda draw: (draw.view(1).sub_(2), draw < 0)[1],
        lambda draw: (draw < 0).logical_not_(),
        lambda draw: torch.randn([]) < 0,
    ],
)
def test_any_other_branch_on_a_draw_is_left_to_python(skips):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="Data-dependent"):
        fusecut.compile(layers(skips), fullgraph=True)(torch.ones(4))


def marking(end):
    def run(x, weight):
        leaf = x[:, None]
        leaf.requires_grad = True
        return end(leaf, weight) if leaf.requires_grad else None

    return run


def test_a_leaf_that_only_a_trained_layer_reads_breaks_no_graph(device):
    run = marking(lambda leaf, weight: F.conv1d(leaf, weight).tanh() * 2)
    check(run, lambda: (noise(device, 4, 32), noise(device, 3, 1, 5, grad=True)))


@pytest.mark.parametrize(
    "end",
    [
        lambda leaf, weight: (F.conv1d(leaf, weight), leaf),
        lambda leaf, weight: (F.conv1d(leaf, weight), leaf * 2),
        lambda leaf, weight: (F.conv1d(leaf, weight.detach()),),
        lambda leaf, weight: (leaf.type_as(weight) + 1,),
    ],
)
def test_a_leaf_that_can_be_seen_is_one(end):
    results = fusecut.compile(marking(end))(torch.ones(4, 32), torch.ones(3, 1, 5, requires_grad=True))
    assert all(result.requires_grad for result in results)


def assign(x):
    x.requires_grad = True


@pytest.mark.parametrize("mark", [assign, lambda x: x.requires_grad_()])
@pytest.mark.parametrize("rename", [lambda x: x.contiguous(), lambda x: x.float().to("cpu")])
def test_another_name_for_an_argument_is_no_new_leaf(rename, mark):
    def run(x, weight):
        mark(rename(x))
        return F.linear(x, weight)

    fusecut.compile(run)(x := torch.ones(4, 8), torch.ones(3, 8, requires_grad=True)).sum().backward()
    torch.testing.assert_close(x.grad, torch.full((4, 8), 3.0))


@pytest.mark.slow
def test_wav2vec2_is_one_graph(device):
    """It has LayerDrop, makes a leaf of its input, and asks for hidden states."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    rates = dict.fromkeys(
        ["layerdrop", "mask_time_prob", "hidden_dropout", "attention_dropout", "activation_dropout"], 0.0
    )
    config = transformers.Wav2Vec2Config(conv_dim=[16] * 7, **sizes, **rates)
    model, audio, found = transformers.Wav2Vec2ForSequenceClassification(config).to(device), noise(device, 2, 4000), []
    with observing() as seen:
        for fn in (fusecut.compile(model.train(), fullgraph=True), model):
            model.zero_grad()
            (result := fn(audio, labels=torch.arange(2, device=device), output_hidden_states=True)).loss.backward()
            found.append([result.hidden_states, [each.grad for each in model.parameters()]])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert len(seen.record.graphs) == 1
