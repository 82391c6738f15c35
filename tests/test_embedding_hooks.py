"""The hook that transformers puts on frozen embeddings breaks no graph."""

import pytest
import torch

import fusecut
from tests.test_live_rows import batch, llama, padding


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.slow_after(1)
def test_adapters_with_checkpoints_are_one_graph(is_reentrant, device):
    peft = pytest.importorskip("peft")
    model = llama(device)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    given, found = batch(device, padding(device)), []
    for fn in (fusecut.compile(model.train(), fullgraph=True), model):
        model.zero_grad()
        fn(**given).loss.backward()
        found.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*found)
    assert sum(each is not None for each in found[0]) == 28


@pytest.mark.slow
def test_a_hook_of_the_user_still_gets_a_leaf(device):
    model, seen = llama(device, checkpoints=True), []
    model.get_input_embeddings().requires_grad_(False).register_forward_hook(lambda *args: seen.append(args[-1]))
    fusecut.compile(model.train())(**batch(device, padding(device))).loss.backward()
    assert seen[0].is_leaf and seen[0].grad.any()
