"""Real tokens a second of TRL's `SFTTrainer` with its defaults: LoRA on a 1B model, and chat-like lengths.

The optimizer and the trainer's own work are included. `inductor` is `torch_compile=True`. The options of `eager` go to
`SFTConfig`, as in `eager:use_liger_kernel=True`. It needs trl and peft, and that contender liger-kernel.
"""

import copy
import sys
import tempfile
import time
from argparse import Namespace
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

from benchmarks import collation, harness, workloads
from benchmarks.check import verdict
from benchmarks.contenders import Contender
from benchmarks.measure import release_memory, synchronize
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.worker import Measure

CONTENDERS = "eager,eager:padding_free=True:max_length=None,eager:use_liger_kernel=True,inductor,fusecut"
ROWS, CHECKED_STEPS = 8, 3
# Of the losses and of the gradients' norms, in bfloat16.
TOLERANCE = 0.03


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        synchronize()
        self.start = time.perf_counter()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        synchronize()
        self.seconds = time.perf_counter() - self.start


def samples(vocabulary: int, longest: int, steps: int) -> list[dict[str, list[int]]]:
    """The first third of each is a prompt."""
    batches = collation.batches(vocabulary, ROWS, longest, steps, has_labels=False)
    texts = [ids[ids > 0].tolist() for batch in batches for ids in batch["input_ids"]]
    return [{"input_ids": x, "completion_mask": [int(n >= len(x) / 3) for n in range(len(x))]} for x in texts]


def train(model: Any, rows: list[dict], args: Namespace, **settings: Any) -> tuple[float, list[float]]:
    """The seconds of one pass over the rows, and what is logged."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<p>": 0, "<s>": 1, "</s>": 2}, "<p>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="</s>")
    settings |= {"per_device_train_batch_size": ROWS, "num_train_epochs": 1, "completion_only_loss": True}
    settings |= {"report_to": "none", "save_strategy": "no", "use_cpu": args.device == "cpu", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(folder, bf16=args.device == "cuda", **settings)
        data, stopwatch = datasets.Dataset.from_list(rows), Stopwatch()
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[stopwatch])
        trainer.train()
    return stopwatch.seconds, [x[key] for x in trainer.state.log_history for key in ("loss", "grad_norm") if key in x]


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    torch.manual_seed(0)
    with torch.device(args.device):
        base = workloads.transformer(transformers.LlamaForCausalLM, args.small, **workloads.BILLION)
    base = base.bfloat16() if args.device == "cuda" else base
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    rows = samples(base.config.vocab_size, 64 if args.small else 1024, CHECKED_STEPS + args.warm_up + args.steps)
    first, warm = ROWS * CHECKED_STEPS, ROWS * (CHECKED_STEPS + args.warm_up)
    _, expected = train(copy.deepcopy(model), rows[:first], args, logging_steps=1)
    release_memory()
    settings = {"eager": contender.options, "inductor": {"torch_compile": True}}.get(contender.name, {})
    model = contender.compile(model) if contender.name == "fusecut" else model
    _, found = train(model, rows[:first], args, logging_steps=1, **settings)
    train(model, rows[first:warm], args, **settings)

    def measure() -> Result:
        if args.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds, _ = train(model, rows[warm:], args, **settings)
        result = verdict(*((abs(ours / eager - 1), TOLERANCE) for ours, eager in zip(found, expected, strict=True)))
        result["step_ms"] = seconds / args.steps * 1e3
        result["tokens_a_second"] = sum(len(row["input_ids"]) for row in rows[warm:]) / seconds
        return result | ({"reserved_gib": torch.cuda.max_memory_reserved() / 2**30} if args.device == "cuda" else {})

    return measure


def main() -> int:
    parser = harness.argument_parser(__doc__, ["sft"], CONTENDERS)
    parser.add_argument("--steps", type=harness.positive, default=100, help="timed steps (%(default)s)")
    parser.add_argument("--warm-up", type=harness.positive, default=8, help="steps before those (%(default)s)")
    results = harness.run("sft", prepare, parser.parse_args())
    print_table("SFTTrainer", results, "step_ms", ["tokens_a_second", "reserved_gib"])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
