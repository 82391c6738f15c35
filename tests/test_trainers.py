"""`fusecut.compile(model)` in the trainers that people use, against eager's losses over several steps and a resume."""

import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import fusecut
from benchmarks.zoo import ZOO
from fusecut.dialects.target import tuned
from fusecut.dialects.tuning import Tuning
from fusecut.frontend.trial.dynamo import breaks_since, count_breaks
from fusecut.pipelines.tiling.live.sets import NAME as LIVE_ROWS
from sweeps.forcing import skipping_dead_rows
from tests.support import observing

pytestmark = pytest.mark.slow
WORDS = [f"w{number}" for number in range(60)]


@pytest.fixture(autouse=True)
def reset_accelerate():
    """A trainer leaves its device and backend in accelerate's global state."""
    yield
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def compiling(graphs):
    """The block compiles that many graphs, and runs their kernels."""
    first = count_breaks()
    with observing() as observed, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has never run")
        yield
    assert not breaks_since(first)
    assert not observed.record.reasons
    assert len(observed.record.graphs) == graphs and observed.launches


def assert_trains_as_eager(train, graphs, **options):
    expected = train(lambda model: model)
    with compiling(graphs):
        losses = train(partial(fusecut.compile, **options))
    assert len(expected) >= 4 and losses == pytest.approx(expected, rel=2e-3)


def llama():
    return ZOO["llama"].build(small=True)[0]


def with_lora(model):
    return pytest.importorskip("peft").get_peft_model(model, lora())


def lora():
    return pytest.importorskip("peft").LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel(
        {word: number for number, word in enumerate(["<p>", "<s>", "</s>", *WORDS])}, "<p>"
    )
    made = tokenizers.Tokenizer(words)
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="<p>", bos_token="<s>", eos_token="</s>"
    )


def texts(first, length=8):
    return [" ".join(WORDS[first + row :][:length]) + " " for row in range(8)]


def settings(folder, **others):
    steps = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "logging_steps": 1, "eval_strategy": "steps"}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 1e-2}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False, "load_best_model_at_end": True}
    return {"output_dir": str(folder), **steps, **sizes, **quiet, **others}


def with_a_resume(make_trainer, folder):
    """The losses of four steps and their evaluations, and then those of a new trainer from the second step on."""
    losses = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        (trainer := make_trainer()).train(resume_from_checkpoint=checkpoint)
        losses += [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]
    return losses


@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["whole", "lora"])
@pytest.mark.parametrize("loss_only", [False, True])
def test_transformers(prepare, loss_only, tmp_path):
    def trainer(wrap):
        model, rows = wrap(prepare(llama())), [{"input_ids": x, "labels": x} for x in torch.randint(500, (8, 16))]
        arguments = transformers.TrainingArguments(**settings(tmp_path))
        return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)

    assert_trains_as_eager(
        lambda wrap: with_a_resume(partial(trainer, wrap), tmp_path), 2 + 2 * loss_only, loss_only=loss_only
    )


@pytest.mark.parametrize("adapters", ["none", "by the trainer", "by the user"])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_with_its_default_checkpointing(kind, adapters, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    columns = {"text": texts(0)} if kind == "SFT" else {"prompt": texts(0), "chosen": texts(9), "rejected": texts(20)}
    data = datasets.Dataset.from_dict(columns)

    def trainer(wrap):
        model = wrap(with_lora(llama()) if adapters == "by the user" else llama())
        given = {"ref_model": llama()} if (kind, adapters) == ("DPO", "none") else {}
        given |= {"peft_config": lora()} if adapters == "by the trainer" else {}
        arguments = getattr(trl, f"{kind}Config")(**settings(tmp_path))
        data_and_words = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
        return getattr(trl, f"{kind}Trainer")(model, args=arguments, **data_and_words, **given)

    # Training and evaluation. DPO's reference is the model with its adapters off.
    graphs = 2 if adapters == "none" or kind == "SFT" else 4 + (adapters == "by the user")
    assert_trains_as_eager(lambda wrap: with_a_resume(partial(trainer, wrap), tmp_path), graphs)


def test_trl_skips_padding_though_its_loss_is_outside_the_model(tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    data = datasets.Dataset.from_dict({"text": [*texts(0, 3), *texts(9, 20)]})

    def train(wrap):
        arguments = trl.SFTConfig(**settings(tmp_path, per_device_train_batch_size=8))
        given = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer(), "peft_config": lora()}
        return with_a_resume(lambda: trl.SFTTrainer(wrap(llama()), args=arguments, **given), tmp_path)

    with skipping_dead_rows(), tuned(min_dropped_ratio=Tuning.min_dropped_ratio), observing() as observed:
        assert_trains_as_eager(train, 2)
    assert observed.launches.count(LIVE_ROWS) == 6


def test_lightning_with_a_step_that_logs(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = (
                nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8)),
                [],
            )

        def training_step(self, batch):
            self.log("loss", loss := (self.network(batch) - batch).square().mean())
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    def train(wrap):
        torch.manual_seed(0)
        losses, data = [], torch.utils.data.DataLoader(torch.randn(12, 8), 4)
        for epochs, checkpoint in ((1, None), (2, tmp_path / "last.ckpt")):
            quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
            trainer.fit(model := wrap(Regression()), data, ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            losses += model.losses
        return losses

    assert_trains_as_eager(train, 1)


def loop(model, loss_of, backward=torch.Tensor.backward):
    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3), []
    for _ in range(4):
        backward(loss := loss_of(model))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_accelerate_with_mixed_precision(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(wrap):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model, tokens = accelerator.prepare(wrap(llama())), torch.randint(500, (2, 16))
        steps = partial(loop, model, lambda model: model(tokens, labels=tokens).loss, accelerator.backward)
        accelerator.save_state(tmp_path)
        first = steps()
        accelerator.load_state(tmp_path)
        again = steps()
        assert first == again and accelerator.unwrap_model(model, keep_fp32_wrapper=False).config
        return first

    assert_trains_as_eager(train, 1)


def test_sentence_transformers(tmp_path):
    library, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    data = datasets.Dataset.from_dict({"anchor": texts(0), "positive": texts(30)})
    ZOO["bert"].build(small=True, dropout=False)[0].bert.save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")

    def trainer(wrap):
        model = wrap(library.SentenceTransformer(str(tmp_path / "bert"), device="cpu"))
        arguments = library.SentenceTransformerTrainingArguments(**settings(tmp_path, learning_rate=1e-4))
        loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        return library.SentenceTransformerTrainer(model, arguments, data, data, loss)

    assert_trains_as_eager(lambda wrap: with_a_resume(partial(trainer, wrap), tmp_path), 2)


def test_a_diffusers_loop_with_lora(tmp_path):
    diffusers, peft = map(pytest.importorskip, ("diffusers", "peft"))

    def train(wrap):
        torch.manual_seed(0)
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "layers_per_block": 1}
        model = wrap(diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=8, **blocks))
        model.requires_grad_(False).add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"]))
        x, text = torch.randn(2, 4, 8, 8), torch.randn(2, 3, 8)
        losses = loop(model, lambda model: (model(x, torch.tensor([3, 7]), text).sample - x).square().mean())
        model.save_lora_adapter(tmp_path)
        return losses

    assert_trains_as_eager(train, 1)
