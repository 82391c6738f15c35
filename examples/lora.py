"""Fine-tune a small pretrained model with LoRA, gradient checkpointing and padded batches, through the `Trainer`."""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import fusecut

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_adapters(model: Any) -> Any:
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.config.use_cache = False
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


class Clock(transformers.TrainerCallback):
    """Logging a step's loss waits for the device."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_log(self, *args: Any, logs: dict, **kwargs: Any) -> None:
        self.times += [time.perf_counter()] if "loss" in logs else []

    def median_step(self) -> float:
        return statistics.median(end - start for start, end in pairwise(self.times))


def train(model: Any, rows: list[dict], collator: Any, steps: int, compiles: bool, *callbacks: Any) -> list[float]:
    """The loss of each step."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=4,
            learning_rate=5e-4,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        model = fusecut.compile(model, loss_only=True) if compiles else model
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, data_collator=collator, callbacks=list(callbacks)
        )
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder (%(default)s)")
    parser.add_argument("--steps", type=int, default=200, help="(%(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 100]
    rows = [
        dict(tokenizer(text, truncation=True, max_length=512 if torch.cuda.is_available() else 128))
        for text in paragraphs
    ]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    runs = []
    for compiles in (False, True):
        model = with_adapters(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
        runs.append(train(model, rows, collator, args.steps, compiles, clock := Clock()))
        losses = f"loss {runs[-1][0]:.4f} at first, {runs[-1][-1]:.4f} at last"
        print(f"{'fusecut' if compiles else 'eager':8} {clock.median_step():.3f} s a step, {losses}")
    print(f"The losses differ by at most {max(abs(ours - eager) for eager, ours in zip(*runs)):.4f}")


if __name__ == "__main__":
    main()
