"""What surrounds a model in training: checkpoints, GradScaler, accumulation and transformers' Trainer."""

import copy
from functools import partial
from itertools import permutations

import accelerate
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fusecut
from benchmarks.zoo import ZOO
from examples import lora
from tests.support import noise, observing


def new_model(device):
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 8)).to(device)


@pytest.mark.parametrize("parent", [lambda module: module, nn.Sequential], ids=["alone", "inside-a-parent"])
def test_state_dict_moves_both_ways(parent, device):
    inner, plain, x = new_model(device).eval(), parent(new_model(device).eval()), noise(device, 4, 8)
    keys = list(inner.state_dict())
    compiled = parent(fusecut.compile(inner))
    assert list(inner.state_dict()) == keys and list(compiled.state_dict()) == list(plain.state_dict())

    plain.load_state_dict(compiled.state_dict())
    torch.testing.assert_close(compiled(x), plain(x))
    for source in (parent(new_model(device)), parent(torch.compile(new_model(device)))):
        compiled.load_state_dict(source.state_dict())
        assert all(map(torch.equal, inner.parameters(), source.parameters()))
    with pytest.raises(RuntimeError, match="Missing key"):
        compiled.load_state_dict({})

    assert list(copy.deepcopy(compiled).state_dict()) == list(plain.state_dict())
    with observing() as observed:
        inner(x)
    assert not observed.launches


@pytest.mark.parametrize("parent", [lambda module: module, nn.Sequential], ids=["alone", "inside-a-parent"])
def test_distributed_checkpoints_move_both_ways(parent, device):
    def trained(model):
        optimizer = torch.optim.AdamW(model.parameters())
        model(noise(device, 4, 8)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    for wrap_source, wrap_loaded in permutations([fusecut.compile, lambda module: module]):
        source, loaded = (trained(parent(wrap(new_model(device)))) for wrap in (wrap_source, wrap_loaded))
        weights, moments = get_state_dict(*source)
        assert list(weights) == list(parent(new_model(device)).state_dict())
        set_state_dict(*loaded, model_state_dict=dict(weights), optim_state_dict=moments)
        again = get_state_dict(*loaded)
        torch.testing.assert_close((again[0], again[1]["state"]), (weights, moments["state"]), rtol=0, atol=0)


def test_grad_scaler_with_accumulation(device):
    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler(device, init_scale=2**22)
        losses = []
        for batches in data:
            for x in batches:
                with torch.autocast(device, torch.float16):
                    losses.append(model(x).float().square().mean())
                scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return torch.stack(losses), scaler.get_scale()

    data, eager = noise(device, 10, 2, 16, 8), new_model(device)
    with observing() as observed:
        losses, scale = train(fusecut.compile(copy.deepcopy(eager)))
    expected, eager_scale = train(eager)
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)
    # The first steps overflow, and are skipped.
    assert scale == eager_scale < 2**22 and len(observed.record.graphs) == 1 and observed.launches


@pytest.fixture
def reset_accelerate():
    """A `Trainer` leaves its device and backend in accelerate's global state."""
    yield (reset := partial(accelerate.state.AcceleratorState._reset_state, reset_partial_state=True))
    reset()


@pytest.mark.slow
def test_transformers_trainer(device, tmp_path, request, monkeypatch, reset_accelerate):
    # Both libraries allow TF32 for a compiled model. Only accelerate's switch can be put back, and eager gets it too.
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    request.addfinalizer(partial(setattr, torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = device == "cuda"

    def train(**settings):
        model, batch = ZOO["gpt2"].build(small=True, dropout=False)
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_steps=3,
            report_to="none",
            **settings,
        )
        rows = [{"input_ids": row, "labels": row} for row in batch["input_ids"]]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    _, expected = train()
    reset_accelerate()
    fusecut.register_with_accelerate()
    with observing() as observed:
        model, losses = train(torch_compile_backend="fusecut")
    assert losses == pytest.approx(expected, rel=1e-3) and losses[-1] < losses[0] and observed.launches
    saved = type(model).from_pretrained(tmp_path / "checkpoint-3")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), check_device=False)


@pytest.mark.parametrize("adapts", [False, True], ids=["whole", "lora"])
def test_the_trainer_reads_a_compiled_module_as_the_plain_one(adapts, tmp_path, reset_accelerate):
    def trainer(wrap):
        model, batch = ZOO["llama"].build(small=True)
        model = wrap(lora.with_adapters(model) if adapts else model)
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1, report_to="none")
        places = torch.arange(batch["input_ids"].shape[1]) * 3
        rows = [{"input_ids": row, "labels": row, "position_ids": places, "text": ""} for row in batch["input_ids"]]
        return transformers.Trainer(model, arguments, eval_dataset=rows)

    expected = trainer(lambda model: model).evaluate()["eval_loss"]
    with observing() as observed:
        assert trainer(fusecut.compile).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
    assert observed.launches


@pytest.mark.slow
def test_the_lora_example_compiles_every_layer(reset_accelerate):
    def losses(compiles):
        model = lora.with_adapters(ZOO["llama"].build(small=True)[0])
        return lora.train(model, rows, collate, 4, compiles)

    def collate(batch):
        tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}

    rows = [{"input_ids": torch.randint(1, 500, (length,)), "unused": "text"} for length in range(5, 21)]
    with observing() as observed:
        assert losses(True) == pytest.approx(losses(False), rel=2e-2 if torch.cuda.is_available() else 1e-4)
    # One graph for the first batch's length, and one for all others.
    assert len(observed.record.graphs) == 2 and observed.launches and not observed.record.reasons
