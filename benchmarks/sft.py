"""Real tokens a second of TRL's `SFTTrainer` with its defaults: LoRA on a 1B model, and chat-like lengths.

The optimizer and the trainer's own work are included. `inductor` is `torch_compile=True`. The options of `eager` go to
`SFTConfig`, as in `eager:use_liger_kernel=True`. It needs trl and peft, and that contender liger-kernel.
"""

import copy
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from threading import Event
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


class Stages(transformers.TrainerCallback):
    """Logs the steps that are checked and the ends of the timed ones. A new trainer could compile again, so the one
    that has warmed up waits for its turn."""

    def __init__(self, untimed: int, last: int) -> None:
        self.untimed, self.last, self.is_warm, self.may_go_on = untimed, last, Event(), Event()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        control.should_log |= step <= CHECKED_STEPS or step in (self.untimed, self.last)
        control.should_training_stop |= step == self.last
        if step == self.untimed:
            self.is_warm.set()
            self.may_go_on.wait()
            self.start = time.perf_counter()
        elif step == self.last > self.untimed:
            synchronize()
            self.seconds = time.perf_counter() - self.start


def samples(vocabulary: int, longest: int, steps: int) -> list[dict[str, list[int]]]:
    """The first third of each is a prompt."""
    batches = collation.batches(vocabulary, ROWS, longest, steps, has_labels=False)
    texts = [ids[ids > 0].tolist() for batch in batches for ids in batch["input_ids"]]
    return [{"input_ids": x, "completion_mask": [int(n >= len(x) / 3) for n in range(len(x))]} for x in texts]


def train(model: Any, rows: list[dict], args: Namespace, stages: Stages, **settings: Any) -> dict[int, dict]:
    """What is logged, by step."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<p>": 0, "<s>": 1, "</s>": 2}, "<p>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>", eos_token="</s>")
    settings |= {"per_device_train_batch_size": ROWS, "num_train_epochs": 1, "completion_only_loss": True}
    settings |= {"report_to": "none", "save_strategy": "no", "use_cpu": args.device == "cpu", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        config, data = trl.SFTConfig(folder, bf16=args.device == "cuda", **settings), datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[stages])
        trainer.train()
    return {entry["step"]: entry for entry in trainer.state.log_history if "loss" in entry}


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    torch.manual_seed(0)
    with torch.device(args.device):
        base = workloads.transformer(transformers.LlamaForCausalLM, args.small, **workloads.BILLION)
    base = base.bfloat16() if args.device == "cuda" else base
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    untimed = CHECKED_STEPS + args.warm_up
    stages = Stages(untimed, untimed + args.steps)
    rows = samples(base.config.vocab_size, 64 if args.small else 1024, stages.last)
    expected = train(copy.deepcopy(model), rows, args, Stages(untimed, CHECKED_STEPS))
    release_memory()
    settings = {"eager": contender.options, "inductor": {"torch_compile": True}}.get(contender.name, {})
    model = contender.compile(model) if contender.name == "fusecut" else model
    run = ThreadPoolExecutor().submit(train, model, rows, args, stages, **settings)
    run.add_done_callback(lambda _: stages.is_warm.set())
    stages.is_warm.wait()

    def measure() -> Result:
        if args.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        stages.may_go_on.set()
        found = run.result()
        ratios = (found[step][key] / entry[key] for step, entry in expected.items() for key in ("loss", "grad_norm"))
        result = verdict(*((abs(ratio - 1), TOLERANCE) for ratio in ratios))
        result["step_ms"] = stages.seconds / args.steps * 1e3
        result["tokens_a_second"] = (found[stages.last]["num_tokens"] - found[untimed]["num_tokens"]) / stages.seconds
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
